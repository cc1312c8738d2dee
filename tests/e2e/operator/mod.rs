//! An operator's daily work: support questions about keys, and the fleet's files.

mod fleet;
mod keys;

use weir_tests::Stack;

/// What a command, given as words, says when it fails.
async fn error_of(stack: &Stack, words: &str) -> String {
    let output = stack.try_weir(&Vec::from_iter(words.split(' '))).await;
    assert!(!output.status.success(), "weir {words} succeeded");
    String::from_utf8(output.stderr).unwrap()
}
