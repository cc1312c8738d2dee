//! `weir bloom`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::json;
use weir_core::lookups::IdKind;
use weir_native::{
    Name, Postgres,
    lookups::{
        Attach, BloomManager, Column, DEFAULT_FALSE_POSITIVE_RATE, Definition, Ids, not_attached,
        read_ids,
    },
};

use crate::{
    files::EncodingArg,
    output::{Output, print},
    progress::Progress,
    stores::{PostgresArgs, RedisArgs, SourceArgs},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Install a table's feed trigger and load its ids, or make a set from a file of ids.
    Attach(AttachArgs),
    /// Load the ids again, and swap the new bloom in.
    Rebuild(Target),
    /// Show a bloom's size and readiness, or those of all.
    Status {
        name: Option<Name>,
        #[command(flatten)]
        stores: Stores,
    },
    /// Add ids to a set that was made from a file.
    Add {
        #[command(flatten)]
        target: Target,
        #[arg(required_unless_present = "file")]
        ids: Vec<String>,
        /// A file with one id on each line, or `-`.
        #[arg(long)]
        file: Option<PathBuf>,
        #[command(flatten)]
        encoding: EncodingArg,
    },
    /// Remove a bloom, with its triggers and its feed.
    Detach(Target),
}

#[derive(clap::Args)]
#[command(mut_arg("redis", |redis| redis.required(false).required_unless_present("print_sql")))]
pub struct AttachArgs {
    /// The name that a lookup's `bloom` refers to.
    name: Name,
    /// As written in SQL, such as `shop.items`.
    #[arg(long, required_unless_present = "file", conflicts_with = "file")]
    table: Option<String>,
    /// The column of ids: an integer, a UUID or text.
    #[arg(long, default_value = "id")]
    column: String,
    /// A file with one id on each line, or `-`.
    #[arg(long, requires = "id")]
    file: Option<PathBuf>,
    #[command(flatten)]
    encoding: EncodingArg,
    /// The type of the ids in the file: integer, uuid or text.
    #[arg(long, value_name = "TYPE", requires = "file")]
    id: Option<IdKind>,
    /// A further column of these ids, whose rows are part of the cached documents. May be repeated.
    #[arg(long, value_name = "TABLE.COLUMN", value_parser = table_column)]
    watch: Vec<Column>,
    /// The most absent ids that may pass, as a share.
    #[arg(long, value_name = "SHARE", default_value_t = DEFAULT_FALSE_POSITIVE_RATE)]
    false_positive_rate: f64,
    /// Print the SQL for a DBA to run, and change nothing.
    #[arg(long, conflicts_with = "file")]
    print_sql: bool,
    #[arg(long, short, env = "WEIR_NAMESPACE")]
    namespace: Name,
    #[command(flatten)]
    redis: Option<RedisArgs>,
    #[command(flatten)]
    databases: Databases,
    /// Which --source holds the table, if there are several.
    #[arg(long = "in", value_name = "NAME")]
    source_name: Option<String>,
}

#[derive(clap::Args)]
pub struct Target {
    name: Name,
    #[command(flatten)]
    stores: Stores,
}

#[derive(clap::Args)]
pub struct Stores {
    #[command(flatten)]
    scope: crate::stores::Scope,
    #[command(flatten)]
    databases: Databases,
}

#[derive(clap::Args)]
struct Databases {
    #[command(flatten)]
    postgres: PostgresArgs,
    #[command(flatten)]
    sources: SourceArgs,
}

fn table_column(text: &str) -> Result<Column, &'static str> {
    let (table, column) = text.rsplit_once('.').ok_or("expected TABLE.COLUMN")?;
    Ok(Column { table: table.to_owned(), column: column.to_owned() })
}

pub async fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Attach(args) => attach(args, output).await,
        Command::Rebuild(target) => rebuild(&target.manager().await?, output).await,
        Command::Status { name: Some(name), stores } => {
            output.fields(&Target { name, stores }.manager().await?.status().await?)
        }
        Command::Status { name: None, stores } => {
            let mut all = Vec::new();
            for definition in stores.definitions().await? {
                all.push(BloomManager::new(stores.scope.redis.open()?, definition).status().await?);
            }
            output.table(&all, "No bloom is attached.")
        }
        Command::Add { target, mut ids, file, encoding } => {
            let definition = target.definition().await?;
            ids.extend(
                file.map(|file| read_id_file(&file, &encoding, definition.kind))
                    .transpose()?
                    .into_iter()
                    .flatten(),
            );
            definition.add(&ids).await?;
            output.fields(&json!({ "added": ids.len() }))
        }
        Command::Detach(target) => {
            target.manager().await?.detach().await?;
            output.fields(&json!({ "detached": &*target.name }))
        }
    }
}

async fn attach(args: AttachArgs, output: Output) -> Result<()> {
    let (ids, first_ids) = match (args.table, args.file.zip(args.id)) {
        (Some(table), _) => (Ids::Table(Column { table, column: args.column }), Vec::new()),
        (_, Some((file, kind))) => (Ids::Set(kind), read_id_file(&file, &args.encoding, kind)?),
        (None, None) => bail!("expected --table, or --file with --id"),
    };
    let AttachArgs { namespace, name, watch, false_positive_rate, .. } = args;
    let attach = Attach { namespace, name, ids, watch, false_positive_rate };
    if args.print_sql {
        return print(&attach.sql()?);
    }
    let redis = args.redis.context("expected --redis")?.open()?;
    let source = args.databases.choose(args.source_name.as_deref())?;
    rebuild(&BloomManager::new(redis, attach.run(&source, &first_ids).await?), output).await
}

async fn rebuild(manager: &BloomManager, output: Output) -> Result<()> {
    let progress = Progress::of("ids");
    let status = manager.rebuild(&|read, expected| progress.show(read, expected)).await;
    drop(progress);
    output.fields(&status?)
}

fn read_id_file(file: &Path, encoding: &EncodingArg, kind: IdKind) -> Result<Vec<String>> {
    read_ids(&encoding.read(file)?, kind).with_context(|| file.display().to_string())
}

impl Databases {
    fn open(&self) -> Result<Vec<(String, Postgres)>> {
        Some(self.sources.open(&self.postgres)?)
            .filter(|all| !all.is_empty())
            .context("expected --postgres or --source")
    }

    /// The one that is named, or else the only `--source`, or else `--postgres`.
    fn choose(&self, name: Option<&str>) -> Result<Postgres> {
        let mut all = self.open()?;
        match name {
            Some(name) => all.retain(|(source, _)| source == name),
            None if all.len() > 1 => all.retain(|(source, _)| source != "postgres"),
            None => {}
        }
        let only = all.pop().filter(|_| all.is_empty());
        Ok(only.context("expected --in with the name of one --source")?.1)
    }
}

impl Stores {
    async fn definitions(&self) -> Result<Vec<Definition>> {
        let mut all = Vec::new();
        for (_, source) in self.databases.open()? {
            all.extend(Definition::all(&source).await?);
        }
        all.retain(|definition| definition.namespace == self.scope.namespace);
        Ok(all)
    }
}

impl Target {
    async fn definition(&self) -> Result<Definition> {
        let named =
            self.stores.definitions().await?.into_iter().find(|found| found.name == self.name);
        Ok(named.ok_or_else(|| not_attached(&self.stores.scope.namespace, &self.name))?)
    }

    async fn manager(&self) -> Result<BloomManager> {
        Ok(BloomManager::new(self.stores.scope.redis.open()?, self.definition().await?))
    }
}
