//! The operator's commands. Each parses its arguments, calls the library and prints.

pub mod bloom;
pub mod check;
pub mod device;
pub mod doctor;
pub mod explain;
pub mod key;
pub mod limit;
pub mod top;
mod usage;
