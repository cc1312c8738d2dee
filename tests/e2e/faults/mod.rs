//! The four promises under faults.
