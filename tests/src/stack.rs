//! The whole product for one test: Envoy, the service, the stores and the application.

use std::{
    net::SocketAddr,
    ops::Deref,
    process::{Command, Output},
    sync::Arc,
};

use serde_json::{Value, json};

use crate::{
    App, Bootstrap, Client, Envoy, Postgres, Redis, Service, eventually, free_address, tools,
};

pub const NAMESPACE: &str = "shop";

type Edit = Arc<dyn Fn(&mut Bootstrap) + Send + Sync>;

/// How a stack is to be built.
#[derive(Clone)]
pub struct Setup {
    filter: Value,
    upstream: Option<SocketAddr>,
    postgres: bool,
    replicas: usize,
    service_arguments: Vec<String>,
    environment: Vec<(String, String)>,
    edits: Vec<Edit>,
}

pub struct Stack {
    pub envoy: Envoy,
    pub service: Service,
    /// Those behind the same Envoy, apart from `service`.
    pub other_replicas: Vec<Service>,
    pub redis: Redis,
    postgres: Option<Postgres>,
    pub app: App,
    setup: Setup,
}

/// Fills in what a test leaves out: the namespace, a service with a long timeout, and the tags
/// `user` and `device` from the headers `x-user` and `x-device`.
/// `"service": null` means no service.
fn complete(mut filter: Value) -> Value {
    let fields = filter.as_object_mut().unwrap();
    fields.entry("namespace").or_insert(NAMESPACE.into());
    fields.entry("service").or_insert(json!({ "cluster": "weir", "timeout": "10s" }));
    fields
        .entry("tags")
        .or_insert(json!({ "user": { "header": "x-user" }, "device": { "header": "x-device" } }));
    filter
}

impl Setup {
    pub fn new(filter: Value) -> Self {
        Self {
            filter: complete(filter),
            upstream: None,
            postgres: false,
            replicas: 1,
            service_arguments: Vec::new(),
            environment: Vec::new(),
            edits: Vec::new(),
        }
    }

    /// Another server, or a broker, in place of the harness's own application.
    pub fn before(self, upstream: SocketAddr) -> Self {
        Self { upstream: Some(upstream), ..self }
    }

    pub fn postgres(self) -> Self {
        Self { postgres: true, ..self }
    }

    /// How many replicas of the service Envoy calls.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// Further arguments for `weir serve`.
    pub fn service(mut self, arguments: &[&str]) -> Self {
        self.service_arguments.extend(arguments.iter().map(ToString::to_string));
        self
    }

    /// A variable for the service and for commands. `WEIR_REDIS` and `WEIR_POSTGRES` replace the
    /// stores' own URLs.
    pub fn variable(mut self, name: &str, value: impl Into<String>) -> Self {
        self.environment.push((name.to_owned(), value.into()));
        self
    }

    pub fn envoy(mut self, edit: impl Fn(&mut Bootstrap) + Send + Sync + 'static) -> Self {
        self.edits.push(Arc::new(edit));
        self
    }

    pub async fn start(self) -> Stack {
        let postgres = if self.postgres { Some(Postgres::start().await) } else { None };
        self.start_on(Redis::start().await, postgres).await
    }

    /// With stores that the test has set up itself.
    pub async fn start_on(self, redis: Redis, postgres: Option<Postgres>) -> Stack {
        let app = App::start().await;
        let mut replicas = Vec::new();
        for _ in 0..self.replicas {
            replicas.push(self.start_service(&redis, postgres.as_ref()).await);
        }
        let envoy = self.start_envoy_for(&app, &replicas).await;
        self.assemble(envoy, replicas, redis, postgres, app)
    }

    /// From parts that the caller has started one by one.
    pub fn assemble(
        self,
        envoy: Envoy,
        mut replicas: Vec<Service>,
        redis: Redis,
        postgres: Option<Postgres>,
        app: App,
    ) -> Stack {
        let service = replicas.remove(0);
        Stack { envoy, service, other_replicas: replicas, redis, postgres, app, setup: self }
    }

    pub async fn start_service(&self, redis: &Redis, postgres: Option<&Postgres>) -> Service {
        let mut command = self.weir(redis, postgres);
        command.arg("serve").args(&self.service_arguments);
        Service::start_command(command).await
    }

    fn weir(&self, redis: &Redis, postgres: Option<&Postgres>) -> Command {
        let mut command = tools::weir();
        command.env("WEIR_REDIS", redis.url());
        command.envs(postgres.map(|postgres| ("WEIR_POSTGRES", postgres.url())));
        command.envs(self.environment.clone());
        command
    }

    /// An Envoy before this application, which calls this service.
    pub async fn start_envoy(&self, app: &App, service: &Service) -> Envoy {
        self.start_envoy_for(app, std::slice::from_ref(service)).await
    }

    pub async fn start_envoy_for(&self, app: &App, replicas: &[Service]) -> Envoy {
        let replicas: Vec<_> = replicas.iter().map(|replica| replica.address).collect();
        let upstream = self.upstream.unwrap_or(app.address);
        let mut bootstrap =
            Bootstrap::render_at(free_address(), &self.filter, upstream, &replicas, &[]);
        self.edits.iter().for_each(|edit| edit(&mut bootstrap));
        Envoy::start(bootstrap).await
    }
}

impl Stack {
    /// With Redis and no Postgres.
    pub async fn start(filter: Value) -> Self {
        Setup::new(filter).start().await
    }

    pub async fn with_postgres(filter: Value) -> Self {
        Setup::new(filter).postgres().start().await
    }

    pub fn postgres(&self) -> &Postgres {
        self.postgres.as_ref().expect("this stack has no Postgres")
    }

    /// Another Envoy with a service replica of its own, on the same stores and application.
    pub async fn another_proxy(&self) -> (Envoy, Service) {
        let service = self.setup.start_service(&self.redis, self.postgres.as_ref()).await;
        (self.setup.start_envoy(&self.app, &service).await, service)
    }

    /// Delivers new filter JSON through xDS, and says whether Envoy took it.
    pub async fn reload(&self, filter: Value) -> bool {
        self.envoy.reload(&complete(filter)).await
    }

    /// Runs a `weir` command against this stack's stores.
    pub async fn try_weir(&self, arguments: &[&str]) -> Output {
        let mut command = self.setup.weir(&self.redis, self.postgres.as_ref());
        command.args(arguments).env("WEIR_NAMESPACE", NAMESPACE);
        tokio::process::Command::from(command).output().await.unwrap()
    }

    /// The `--json` output of a command, given as words, that must succeed.
    pub async fn weir(&self, words: &str) -> Value {
        let output = self.try_weir(&words.split(' ').chain(["--json"]).collect::<Vec<_>>()).await;
        assert!(
            output.status.success(),
            "weir {words}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Waits until Weir itself refuses this path, which shows that its bloom is ready.
    pub async fn until_refused(&self, path: &str) {
        eventually("the bloom is ready", async || {
            self.get(path).await.outcome() == "404 not_found"
        })
        .await;
        // Another worker that was told "not ready" believes it for a quarter of a second.
        crate::sleep_ms(300).await;
    }
}

/// A stack is called through its Envoy.
impl Deref for Stack {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.envoy.client
    }
}
