//! The boots with the kernel's Soft-RoCE.

use super::{linux, srq, traffic, uc, verbs};
use crate::rig::plan::{Boot, check};

pub fn boots() -> Vec<Boot> {
    vec![stock(), linux::rxe(stock()), verbs::rxe(stock())]
}

/// The kernel's Soft-RoCE needs no model, so this boot checks the rig and `verbs-check` themselves.
fn stock() -> Boot {
    let checks = [
        vec![check("active", "active"), check("corruption", "corruption")],
        [traffic(), uc(), srq()].concat(),
    ];
    Boot { name: "rxe".into(), family: "rxe", checks: checks.concat(), ..Boot::default() }
}
