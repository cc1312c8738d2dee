//! The JSON API's routes, and the OpenAPI document that is made from their handlers' types.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    extract::State,
    handler::Handler,
    response::NoContent,
    routing::{get, on},
};
use http::Method;
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{
    Service,
    access::{Admin, Client},
    problem::{Body, Path, Problem, ProblemDocument, Query},
};

const PREFIX: &str = "/v1/namespaces/{namespace}";

pub struct Api {
    router: Router<Arc<Service>>,
    paths: Value,
    schemas: SchemaGenerator,
}

impl Api {
    pub fn new() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|it| it.definitions_path = "/components/schemas".into());
        Self { router: Router::new(), paths: json!({}), schemas: settings.into_generator() }
    }

    /// `path` follows the namespace. `name` is the call's name in generated clients.
    pub fn route<H, T, A>(
        mut self,
        method: Method,
        path: &str,
        (name, summary): (&str, &str),
        handler: H,
    ) -> Self
    where
        H: Handler<T, Arc<Service>> + Signature<A>,
        T: 'static,
    {
        let path = [PREFIX, path].concat();
        let names = path.split('/').filter_map(|segment| segment.strip_circumfix('{', '}'));
        let parameter = |name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
        let problem = json!({ "application/problem+json": { "schema": self.schemas.subschema_for::<ProblemDocument>() } });
        let mut operation = json!({
            "operationId": name, "summary": summary, "parameters": Value::from_iter(names.map(parameter)),
            "responses": { "default": { "description": "An error. 503 may pass.", "content": problem } },
        });
        H::describe(&mut operation, &mut self.schemas);
        self.paths[&path][method.as_str().to_lowercase()] = operation;
        let method = method.try_into().expect("the API has only the usual methods");
        Self { router: self.router.route(&path, on(method, handler)), ..self }
    }

    pub fn finish(mut self) -> Router<Arc<Service>> {
        let bearer =
            |description| json!({ "type": "http", "scheme": "bearer", "description": description });
        let document = json!({
            "openapi": "3.1.0",
            "info": { "title": "Weir", "version": env!("CARGO_PKG_VERSION") },
            "paths": self.paths,
            "components": {
                "schemas": self.schemas.take_definitions(true),
                "securitySchemes": { "namespace": bearer("The namespace's token"), "admin": bearer("The admin token") },
            },
        });
        self.router.route("/openapi.json", get(Json(document)))
    }
}

/// A handler's argument or result, which adds what it means to an OpenAPI operation.
pub trait Described {
    fn describe(_operation: &mut Value, _: &mut SchemaGenerator) {}
}

impl<T> Described for State<T> {}
impl<T> Described for Extension<T> {}
impl<T> Described for Path<T> {}

impl Described for Client {
    fn describe(operation: &mut Value, _: &mut SchemaGenerator) {
        operation["security"] = json!([{ "namespace": [] }]);
    }
}

impl Described for Admin {
    fn describe(operation: &mut Value, _: &mut SchemaGenerator) {
        operation["security"] = json!([{ "admin": [] }]);
    }
}

impl<T: JsonSchema> Described for Body<T> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        operation["requestBody"] = json!({ "required": true, "content": content::<T>(schemas) });
    }
}

/// A struct is a parameter for each field, and a map is any parameters.
impl<T: JsonSchema> Described for Query<T> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        let whole = T::json_schema(schemas).to_value();
        let fields = whole["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, schema)| (&**name, schema));
        let any = json!({ "type": "object", "additionalProperties": { "type": "string" } });
        let all = fields.chain(whole["additionalProperties"].is_object().then_some(("tags", &any)));
        let parameters = operation["parameters"].as_array_mut().expect("each operation has them");
        parameters.extend(
            all.map(|(name, schema)| json!({ "name": name, "in": "query", "schema": schema })),
        );
    }
}

impl<T: JsonSchema> Described for Json<T> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        operation["responses"]["200"] =
            json!({ "description": "OK", "content": content::<T>(schemas) });
    }
}

impl Described for NoContent {
    fn describe(operation: &mut Value, _: &mut SchemaGenerator) {
        operation["responses"]["204"] = json!({ "description": "Done" });
    }
}

fn content<T: JsonSchema>(schemas: &mut SchemaGenerator) -> Value {
    json!({ "application/json": { "schema": schemas.subschema_for::<T>() } })
}

/// A handler, whose arguments are the tuple `A`.
pub trait Signature<A> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator);
}

macro_rules! signature {
    ($($argument:ident)*) => {
        impl<H, F, R: Described, $($argument: Described),*> Signature<($($argument,)*)> for H
        where
            H: Fn($($argument),*) -> F,
            F: Future<Output = Result<R, Problem>>,
        {
            fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
                $($argument::describe(operation, schemas);)*
                R::describe(operation, schemas);
            }
        }
    };
}

signature!(A B C);
signature!(A B C D);
signature!(A B C D E);
