//! End-to-end tests, named by scenario.

mod deploy;
mod faults;
