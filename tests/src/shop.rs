//! The demo shop. It knows nothing of Weir: it takes orders, lists items and hears from devices.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, State},
    routing::{get, post},
};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_postgres::{Client, NoTls};

const SCHEMA: &str = "
    create table if not exists items (
        id bigserial primary key, title text not null, price integer not null, description text
    );
    create table if not exists orders (id bigserial primary key, body text not null);
    insert into items (title, price, description)
    select 'Item ' || n, 100 + n, 'The long text that a list of items has no use for.'
    from generate_series(1, 1000) as n where not exists (select from items);
";

type Database = State<Arc<Client>>;
type Answer = Result<(StatusCode, Json<Value>), StatusCode>;

/// Makes the shop's tables, and returns its server.
pub async fn open(
    listener: TcpListener,
    postgres: &str,
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<>> {
    let (database, connection) = tokio_postgres::connect(postgres, NoTls).await?;
    let connection = tokio::spawn(connection);
    database.batch_execute(SCHEMA).await?;
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/orders", post(create_order))
        .route("/items", post(create_item))
        .route("/items/{id}", get(item))
        .route("/v1/readings", post(async || StatusCode::ACCEPTED))
        .with_state(Arc::new(database));
    Ok(async {
        tokio::select! {
            served = axum::serve(listener, routes) => Ok(served?),
            closed = connection => Ok(closed??),
        }
    })
}

fn failed(_: tokio_postgres::Error) -> StatusCode {
    StatusCode::INTERNAL_SERVER_ERROR
}

async fn create_order(database: Database, body: String) -> Answer {
    let insert = "insert into orders (body) values ($1) returning id";
    let id: i64 = database.query_one(insert, &[&body]).await.map_err(failed)?.get(0);
    Ok((StatusCode::CREATED, Json(json!({ "order": id }))))
}

async fn create_item(database: Database, title: String) -> Answer {
    let insert = "insert into items (title, price) values ($1, 100) returning id";
    let id: i64 = database.query_one(insert, &[&title]).await.map_err(failed)?.get(0);
    Ok((StatusCode::CREATED, Json(json!({ "item": id }))))
}

async fn item(database: Database, Path(id): Path<i64>) -> Answer {
    let select = "select to_json(items)::text from items where id = $1";
    let row =
        database.query_opt(select, &[&id]).await.map_err(failed)?.ok_or(StatusCode::NOT_FOUND)?;
    Ok((StatusCode::OK, Json(serde_json::from_str(row.get(0)).unwrap_or_default())))
}
