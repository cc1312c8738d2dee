//! Files as people save them read like clean ones, and ambiguous ones are refused with the cause.

mod checks;

use proptest::{prelude::*, test_runner::RngSeed};
use weir_core::{lookups::IdKind, tags::registry::Device};
use weir_native::{
    lookups::read_ids,
    registry::{Change, Entry, Headings, read_csv, write_csv},
};

fn devices(file: &str) -> Result<Vec<Change>, String> {
    devices_under(&Headings::default(), file)
}

fn devices_under(headings: &Headings, file: &str) -> Result<Vec<Change>, String> {
    let file = read_csv(file, headings).map_err(|error| error.to_string())?;
    Ok(file.changes().map(|(_, change)| change).collect())
}

#[test]
fn a_device_csv_reads_the_same_however_it_was_saved() {
    let mut first = Change::to("007").unwrap();
    first.bind("c1").and(first.set("home_town", "Zürich, ZH")).unwrap();
    let expected = Ok(vec![first, Change::to("d2").unwrap()]);
    for file in [
        "device,client,home_town\n007,c1,\"Zürich, ZH\"\nd2,,\n",
        "\u{feff}Device ID;Client ID;Home Town\r\n007;c1;Zürich, ZH\r\nd2;\r\n",
        "device,client,tag:home_town\n=\"007\",\"=\"\"c1\"\"\",\"Zürich, ZH\"\nd2,,\n",
        "sep=\t\nHOME_TOWN\tDEVICE\tCLIENT\nZürich, ZH\t007\tc1\n\n\t\t\n\td2",
        "Fleet export;;;\n;;;\ndevice; client; home_town;\n 007 ; c1; Zürich, ZH;\ndevice; client; home_town;\nd2;;;\n",
        "\u{feff}device,client,home_town\n007,c1,\"Zürich, ZH\"\n\u{feff}device,client,home_town\nd2,,\n",
    ] {
        assert_eq!(devices(file), expected, "{file:?}");
    }
}

#[test]
fn an_ambiguous_device_csv_names_the_line_and_the_cause() {
    for (file, expected) in [
        ("d1,c1\n", "expected a header row with a `device` column"),
        ("device,town\nd1,Bern\nd2,Zürich, ZH\n", "line 3: \"ZH\" in column 3 has no heading"),
        ("device,town\nd1,Bern\n1 row\n", "line 3: expected 2 cells, found one"),
        ("device,town\n,Bern\n", "line 2: expected a device id"),
        ("device,town,Town\n", "line 1: the column \"Town\" is there twice"),
        ("device,town\nd1,device\ntown,device\n", "line 3: this is a second header"),
        ("device,presence\n", "line 1: the column \"presence\": the tag group `presence` is kept"),
        ("device,工厂\n", "line 1: the column \"工厂\": expected a name"),
        ("device\r\nd1\r\n\r\n8.61234E+14\r\n", "line 4: a spreadsheet has rounded 8.61234E+14"),
        ("device;imei\nd1;8,61234E+14\n", "line 2: a spreadsheet has rounded"),
        (
            "device,client\nd1,c\nd1,c\nd2,c\n",
            "line 4: the client \"c\" is given to \"d2\", and on line 2 to \"d1\"",
        ),
        ("device,town\nd1,\"Bern\nd2,Basel\n", "line 2: a quote opens a cell"),
        ("device,town\nd1,\"5 inch\nd2,\"7 inch\n", "line 2: a quote opens a cell"),
        (
            "device,kind\nd1,sensor\nd2,device,spare\n",
            "line 3: \"spare\" in column 3 has no heading",
        ),
    ] {
        assert!(
            devices(file).is_err_and(|error| error.starts_with(expected)),
            "{file:?}: {:?}",
            devices(file)
        );
    }
}

#[test]
fn a_reports_totals_and_notes_are_refused_with_their_line() {
    for (rows, line, id) in [
        ("d1,Bern\nTotal: 1,", 3, "Total: 1"),
        ("d1,Bern\nSubtotal,1\nd2,Basel", 3, "Subtotal"),
        ("alpha,Bern\n合计：1,", 3, "合计：1"),
        ("d1,Bern\nBern Total,1", 3, "Bern Total"),
        ("d1,Bern\n1,Bern Count", 3, "1"),
        ("d1,Bern\nExported:,ann", 3, "Exported:"),
        ("d1,Bern\n(1 row),", 3, "(1 row)"),
        ("d1,Bern\n\nConfidential,", 4, "Confidential"),
        ("d1,Bern\n,\nPrepared by,Ann Lee", 4, "Prepared by"),
        ("d1,Bern\nMade by ERP,\nPrinted by Ann,\nEnd of report,", 3, "Made by ERP"),
        ("Pump 1,Bern\nPump 2,Bern\nPage 1 of 1,", 4, "Page 1 of 1"),
        ("------,----\nd1,Bern", 2, "------"),
        ("d1,Bern\n#REF!,Bern", 3, "#REF!"),
    ] {
        let error = devices(&format!("device,town\n{rows}\n")).unwrap_err();
        assert!(error.starts_with(&format!("line {line}: {id:?} looks like a total")), "{error}");
    }
}

#[test]
fn a_device_that_resembles_a_footer_can_be_imported() {
    for (file, last) in [
        ("device,town\nd1,Bern\ntotal-1,\n", "total-1"),
        ("device,town\nd1,Bern\nd2,Bern\nfront door,Bern\n", "front door"),
        ("device,town\nd1,Bern\ngateway,\n", "gateway"),
        ("device,town\nd1,Bern\n\nd2,\n", "d2"),
        ("device,metric\n7,speed\n8,count\n", "8"),
        ("device\npump 1\npump 2\n", "pump 2"),
        ("device,town\npump 1,Bern\npump 2,\n", "pump 2"),
        ("device,town\nd1,Bern\n=\"front door\",\n", "front door"),
        ("device,town\nd1,Bern\n=\"Total\",\n", "Total"),
    ] {
        assert_eq!(devices(file).unwrap().last().unwrap().device(), last, "{file:?}");
    }
}

#[test]
fn an_export_of_devices_with_nothing_set_imports_again() {
    let ids = ["d1", "d2", "d3", "front door", "Total", "= 1", "#N/A", "---", "a:"];
    let entry = |id: &str| Entry {
        device: Device { id: id.to_owned(), tags: [].into(), online: false },
        clients: Vec::new(),
    };
    let mut file = Vec::new();
    write_csv(&ids.map(entry), &mut file).unwrap();
    let expected = ids.map(|id| Change::to(id).unwrap());
    assert_eq!(devices(str::from_utf8(&file).unwrap()), Ok(expected.into()));
}

#[test]
fn columns_can_be_renamed_and_skipped() {
    let renamed = [("imei", "device"), ("工厂", "factory"), ("firmware  (VER)", "firmware")];
    let headings = Headings {
        renamed: renamed.map(|(old, new)| (old.to_owned(), new.to_owned())).into(),
        skipped: vec!["notes".to_owned()],
    };
    let mut expected = Change::to("d1").unwrap();
    expected.set("factory", "上海").and(expected.set("firmware", "2.1")).unwrap();
    let file = "IMEI,工厂,Notes,Firmware (ver)\nd1,上海,\"two\nlines\",2.1\n,,only a note,\n";
    assert_eq!(devices_under(&headings, file), Ok(vec![expected]));
    assert_eq!(
        devices_under(&headings, "imei,notes\n").unwrap_err(),
        "line 1: there is no column \"工厂\""
    );
}

#[test]
fn an_id_file_reads_the_same_however_it_was_saved() {
    for file in [
        "7\n12\n",
        "\u{feff}007\r\n\r\n+12",
        "Items of 2026\nID;\n\"7\";\n 12 ;\n;\n",
        "7\r12\r",
        "7\n\u{feff}12",
    ] {
        assert_eq!(
            read_ids(file, IdKind::Integer),
            Ok(vec!["7".to_owned(), "12".to_owned()]),
            "{file:?}"
        );
    }
    let columns = read_ids("sku-1, in stock", IdKind::Text).unwrap();
    assert_eq!(columns, ["in stock", "sku-1", "sku-1, in stock"]);
    let quoted = read_ids("\"Byron, Ada\",in stock", IdKind::Text).unwrap();
    assert!(quoted.contains(&"Byron, Ada".to_owned()));
    let text = read_ids("\"a \"\"b\"\"\"\r\n", IdKind::Text).unwrap();
    assert_eq!(text, ["\"a \"\"b\"\"\"", "a \"b\""]);
}

#[test]
fn an_id_that_a_spreadsheet_has_mangled_is_refused_and_never_dropped() {
    for (file, line) in [("id\n1,234\n", 2), ("7\n8,name\n", 2), ("7\ntotal\n", 2)] {
        let error = read_ids(file, IdKind::Integer).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("line {line}: expected one id of type integer")),
            "{error}"
        );
    }
    for kind in [IdKind::Integer, IdKind::Text] {
        let error = read_ids("1.2E+15\n7\n", kind).unwrap_err().to_string();
        assert!(error.starts_with("line 1: a spreadsheet has rounded"), "{error}");
    }
    let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    for first in [&uuid[..13], &format!("{uuid};new")] {
        let error = read_ids(&format!("{first}\n{uuid}"), IdKind::Uuid).unwrap_err();
        assert!(error.to_string().starts_with("line 1"), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_export_imports_again_unchanged(
        values in proptest::array::uniform4("(device|client|total|true|mar|E\\+|[0-2 ='\"@,;.é-]){1,4}"),
        group in "client|device_id|town|007",
    ) {
        let [id, first, second, value] = values;
        let device = Device { id, tags: [(group.clone(), value.clone())].into(), online: false };
        let row = |client: &String| {
            let mut change = Change::to(&device.id).unwrap();
            change.bind(client).and(change.set(&group, &value)).map(|()| change).unwrap()
        };
        let (clients, mut file) = (vec![first, second], Vec::new());
        let expected = clients.iter().map(row).collect();
        write_csv(&[Entry { device, clients }], &mut file).unwrap();
        prop_assert_eq!(devices(str::from_utf8(&file).unwrap()), Ok(expected));
    }

    #[test]
    fn any_text_is_read_or_refused(text in "(device|client|redis(\\+cluster|\\+sentinel)?://|[,;\t\"\r\n a7é@/:?-]){0,30}") {
        checks::ALL.iter().for_each(|check| check(&text));
    }
}
