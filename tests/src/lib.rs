//! The verbs tests that every family and platform must pass.
