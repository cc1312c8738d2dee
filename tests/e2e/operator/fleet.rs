//! Listing, exporting and importing devices.

use std::fs;

use tempfile::NamedTempFile;
use weir_tests::{Stack, Value, eventually, json};

use super::error_of;

fn file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn import(file: &NamedTempFile, flags: &str) -> String {
    format!("device import {} {flags}", file.path().display()).trim_end().to_owned()
}

fn utf16(text: &str) -> Vec<u8> {
    ["\u{feff}", text].concat().encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[tokio::test]
async fn the_fleet_is_listed_by_tag_and_its_export_imports_again_unchanged() {
    let stack = Stack::with_postgres(json!({})).await;
    stack.weir("device set 007 line==1+1 model=1-2 --bind c1 --bind 861234567890123").await;
    stack.weir("device set d2 line=b").await;
    stack.weir("device set d3").await;
    let ids = async |tags: &str| {
        Value::from_iter(
            stack
                .weir(&format!("device list {tags}"))
                .await
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["id"].clone()),
        )
    };
    assert_eq!(
        [ids("line=b").await, ids("model=").await, ids("line=b model=1-2").await],
        [json!(["d2"]), json!(["d2", "d3"]), json!([])]
    );
    assert_eq!(stack.weir("device show --client c1").await["id"], "007");

    // From Postgres, if Redis has lost them.
    stack.redis.run::<()>(&["FLUSHALL"]).await;
    let exported = stack.try_weir(&["device", "export"]).await.stdout;
    let first_row = r#""=""007""","=""861234567890123""",'=1+1,"=""1-2""""#;
    assert_eq!(str::from_utf8(&exported).unwrap().lines().nth(1), Some(first_row));
    let exported = file(exported);
    assert_eq!(stack.weir(&import(&exported, "-n copy --dry-run")).await["would_import"], 4);
    assert_eq!(stack.weir("device list -n copy").await, json!([]));
    assert_eq!(stack.weir("device list device=007").await[0]["id"], "007");
    stack.weir(&import(&exported, "-n copy")).await;
    assert_eq!(stack.weir("device list -n copy").await, stack.weir("device list").await);
}

#[tokio::test]
async fn a_file_is_read_in_its_encoding_or_refused_with_the_remedy() {
    let stack = Stack::with_postgres(json!({})).await;
    let town = async |file: &NamedTempFile, flags: &str| {
        stack.weir(&import(file, flags)).await;
        stack.weir("device show d1").await["tags"]["town"].take()
    };
    assert_eq!(town(&file(utf16("device\ttown\r\nd1\tZürich\r\n")), "").await, "Zürich");
    let gbk = file(b"device,\xb9\xa4\xb3\xa7,notes\nd1,\xc9\xcf\xba\xa3,\"a\nb\"\n");
    for (file, flags, remedy) in [
        (&gbk, "", "--encoding"),
        (&file(b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00\x21\x00\xa4\xff"), "", "save as CSV"),
        (&gbk, "--encoding gbk", "--rename"),
        (&gbk, "--encoding gbk --rename 工厂=town", "--skip"),
    ] {
        assert!(error_of(&stack, &import(file, flags)).await.contains(remedy), "{remedy}");
    }
    assert_eq!(town(&gbk, "--encoding gbk --rename 工厂=town --skip notes").await, "上海");
    assert_eq!(
        town(&file(b"device;town\nd1;Gen\xe8ve\n"), "--encoding windows-1252").await,
        "Genève"
    );

    let (ids, filter) = (file(utf16("id\r\n7\r\n8\r\n")), file(utf16(r#"{"namespace": "shop"}"#)));
    assert_eq!(
        stack
            .weir(&format!("bloom attach codes --id integer --file {}", ids.path().display()))
            .await["ids"],
        2
    );
    assert_eq!(
        stack.weir(&format!("check {}", filter.path().display())).await["namespace"],
        "shop"
    );
}

#[tokio::test]
async fn a_failed_import_says_how_much_was_applied() {
    let stack = Stack::start(json!({})).await;
    let crowded = file(String::from_iter(
        ["device,client\n".to_owned()].into_iter().chain((0..40).map(|it| format!("d,c{it}\n"))),
    ));
    let said = error_of(&stack, &import(&crowded, "")).await;
    let bound = stack.weir("device show d").await["clients"].as_array().unwrap().len();
    assert!(
        said.contains(&format!("{bound} of 40 rows were imported, and {} refused", 40 - bound)),
        "{said}"
    );

    // Redis fills up on the way.
    let large = file(String::from_iter(
        ["device\n".to_owned()].into_iter().chain((0..30_000).map(|it| format!("device-{it}\n"))),
    ));
    stack.redis.run::<()>(&["CONFIG", "SET", "maxmemory", "4mb"]).await;
    let said = error_of(&stack, &import(&large, "-n large")).await;
    stack.redis.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;
    let count = stack.weir("device list -n large").await.as_array().unwrap().len();
    assert!(
        count > 0
            && said.contains(&format!(
                "{count} of 30000 rows were imported. A store failed at line {}",
                count + 2
            )),
        "{said}"
    );
}

#[tokio::test]
async fn an_override_takes_a_wildcard_and_a_digest_from_top() {
    let limit = json!({ "name": "plan", "per": ["key"], "window": { "max": 1, "period": "1h" } });
    let stack =
        Stack::start(json!({ "tags": { "key": { "header": "x-api-key" } }, "limits": [limit] }))
            .await;
    let status = async |key: &str| stack.get("/").header("x-api-key", key).await.status;
    eventually("it is listed", async || {
        status("sk-1").await == 429 && stack.weir("top").await[0].is_object()
    })
    .await;
    let pasted = stack.weir("top").await[0]["key"].as_str().unwrap().to_owned();
    stack.weir(&format!("limit set plan {pasted} --max 2")).await;
    eventually("the digest's key has more", async || status("sk-1").await == 200).await;
    assert_eq!([status("sk-2").await, status("sk-2").await], [200, 429]);
    stack.weir("limit set plan key=* --max 5").await;
    eventually("every key has more", async || status("sk-2").await == 200).await;
}
