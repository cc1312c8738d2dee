//! The operator's commands. Each parses its arguments, calls the library and prints.

pub mod bloom;
pub mod check;
pub mod device;
pub mod doctor;
pub mod explain;
mod import;
pub mod key;
pub mod limit;
pub mod migrate;
pub mod top;
mod usage;
