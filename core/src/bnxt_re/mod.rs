//! Broadcom NetXtreme RoCE cards.

pub mod layout;
