apiVersion: v1
kind: ServiceAccount
metadata:
  name: weir
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir
spec:
  replicas: 2
  selector:
    matchLabels: { app: weir }
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: weir }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7070"
        # The sidecar must outlast the service's drain, and the 10 s that open requests then get.
        proxy.istio.io/config: |
          holdApplicationUntilProxyStarts: true
          terminationDrainDuration: 20s
    spec:
      serviceAccountName: weir
      # Kubernetes would add variables such as WEIR_PORT, among the service's own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: weir }
      containers:
        - name: weir
          image: weir
          args: [serve, --listen=0.0.0.0:7070, --token-dir=/etc/weir/tokens, --drain=5s]
          # WEIR_REDIS and WEIR_POSTGRES, and any of WEIR_SOURCE, WEIR_ANSWER_KEY and WEIR_ADMIN_TOKEN.
          envFrom:
            - secretRef: { name: weir-stores }
          ports:
            - { name: http2, containerPort: 7070 }
          readinessProbe:
            httpGet: { path: /readyz, port: http2 }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: http2 }
            timeoutSeconds: 3
          # No CPU limit: every guarded request would wait out the throttling.
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tokens, mountPath: /etc/weir/tokens, readOnly: true }
      volumes:
        - name: tokens
          secret: { secretName: weir-tokens }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weir
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: weir }
