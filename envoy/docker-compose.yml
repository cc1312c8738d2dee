# The demo shop behind Envoy and Weir: `docker compose up`.
# `docker compose --profile monitoring up` adds Prometheus and Grafana.
# The secrets here are the demo's own, so every port is published on loopback only.

x-build: &build
  context: ..
  dockerfile: envoy/Dockerfile
  # Each is passed on only if it is set. The defaults are in the Dockerfile.
  args: [RUST_IMAGE, BASE_IMAGE, MICROMAMBA_IMAGE, ENVOY_IMAGE, PROFILE]

x-health: &health
  interval: 2s
  timeout: 3s
  retries: 30

x-stores: &stores
  WEIR_NAMESPACE: shop
  WEIR_REDIS: redis://redis
  WEIR_POSTGRES: &postgres postgres://postgres:demo@postgres/postgres

volumes:
  # Envoy's configuration, and the filters that it watches.
  config:

services:
  envoy:
    build: { <<: *build, target: envoy }
    environment:
      WEIR_TOKEN: ${WEIR_TOKEN:-a-token-for-the-demo}
    volumes: [config:/etc/weir:ro]
    ports:
      - 127.0.0.1:${PORT:-8080}:8080
      - 127.0.0.1:${MQTT_PORT:-1883}:1883
      - 127.0.0.1:${ADMIN_PORT:-9901}:9901
    healthcheck: { <<: *health, test: [CMD, healthy, "9901", /ready] }
    # Over the 310 s for which `with-drain` may wait. It exits as soon as Envoy is idle.
    stop_grace_period: 320s
    # Compose stops in the reverse order, so these are still there while Envoy drains.
    depends_on:
      render: { condition: service_completed_successfully }
      broker: { condition: service_started }
      weir: { condition: service_healthy }
      shop: { condition: service_healthy }

  weir:
    build: { <<: *build, target: service }
    environment:
      <<: *stores
      WEIR_TOP_METRICS: "20"
      WEIR_TOKENS: shop=${WEIR_TOKEN:-a-token-for-the-demo}
    read_only: true
    # For `docker compose exec weir weir apply /policy/weir.json --to /etc/weir/envoy.yaml`.
    volumes: &config [.:/policy:ro, config:/etc/weir]
    healthcheck: { <<: *health, test: [CMD, healthy, "7070", /readyz] }
    # Over the 10 s that open requests get.
    stop_grace_period: 15s
    # The stores are named so that they stop later: `attach` has exited, and holds nothing up.
    depends_on:
      redis: { condition: service_healthy }
      postgres: { condition: service_healthy }
      attach: { condition: service_completed_successfully }

  render:
    build: { <<: *build, target: service }
    volumes: *config
    entrypoint: [sh, -c]
    command:
      - >-
        weir render envoy /policy/weir.json --mqtt /policy/mqtt.json --module /etc/envoy/weir.wasm
        --listen 0.0.0.0:8080 --mqtt-listen 0.0.0.0:1883 --admin 0.0.0.0:9901
        --application shop:8000 --broker broker:1883 --service weir:7070
        --ecds /etc/weir >/etc/weir/envoy.yaml

  # Runs once the shop has made its tables.
  attach:
    build: { <<: *build, target: service }
    command: bloom attach items --table items
    environment: *stores
    depends_on:
      redis: { condition: service_healthy }
      shop: { condition: service_healthy }

  shop:
    build: { <<: *build, target: shop }
    command: ["0.0.0.0:8000", *postgres]
    # The shop has no signal handler, and as process 1 it would ignore SIGTERM.
    init: true
    healthcheck: { <<: *health, test: [CMD, healthy, "8000", /healthz] }
    depends_on:
      postgres: { condition: service_healthy }

  broker:
    image: ${MOSQUITTO_IMAGE:-eclipse-mosquitto:2.0}
    command: mosquitto -c /etc/mosquitto.conf
    volumes:
      - ./mosquitto.conf:/etc/mosquitto.conf:ro

  redis:
    image: ${REDIS_IMAGE:-redis:8.8}
    command: redis-server --maxmemory 256mb --protected-mode no
    healthcheck: { <<: *health, test: [CMD, redis-cli, ping] }

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:18}
    environment:
      POSTGRES_PASSWORD: demo
    # Over TCP, because the server that sets the database up listens only on a socket.
    healthcheck: { <<: *health, test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres] }

  prometheus:
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090

  grafana:
    profiles: [monitoring]
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/weir.json
    volumes:
      - ./monitoring/grafana-datasource.yml:/etc/grafana/provisioning/datasources/weir.yml:ro
      - ./monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/weir.yml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/weir.json:ro
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    depends_on: [prometheus]
