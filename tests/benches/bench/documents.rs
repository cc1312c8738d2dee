//! JSON bodies. Members are out of order, as a canonicaliser would find them.

/// An order of just over this many kilobytes.
pub fn order(kilobytes: usize) -> String {
    let mut json = concat!(
        r#"{"customer":{"name":"Ada Byron","id":48213,"email":"ada@example.com"},"#,
        r#""currency":"EUR","note":"Leave it at the \"blue\" door","gift":false,"lines":["#
    )
    .to_owned();
    let mut line = 0;
    while json.len() < kilobytes * 1024 {
        let (sku, quantity, price) = (10_000 + line * 37, 1 + line % 5, 3 + line % 90);
        json += &format!(
            r#"{{"sku":"HW-{sku}","title":"Brass hinge, size {line}","quantity":{quantity},"price":{price}.95,"tags":["brass","door"]}},"#
        );
        line += 1;
    }
    json.pop();
    json + "]}"
}

/// An order of 26 KB under 100 objects, each of which must be reordered.
pub fn nested() -> String {
    format!("{}{}{}", r#"{"z":"#.repeat(100), order(26), r#","a":1}"#.repeat(100))
}
