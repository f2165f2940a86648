//! The rules of the source tree, checked by reading it.
#![cfg(not(loom))]

mod layers;
mod names;
mod source;

/// The starts of the paths that do not follow the rules yet.
const NOT_YET: &[&str] = &[
    "error.rs",
    "queue/",
    "verbs/cq/",
    "verbs/post/",
    "verbs/qp/stranded.rs",
    "families/bnxt_re/completion.rs",
    "families/bnxt_re/entry.rs",
    "families/bnxt_re/recv.rs",
    "families/bnxt_re/send/",
    "families/hcr/descriptor.rs",
    "families/hcr/firmware/management.rs",
    "families/hcr/segments.rs",
    "families/mlx4/completion.rs",
    "families/mlx4/recv.rs",
    "families/mlx4/send/",
    "families/mlx4/shared.rs",
    "families/mthca/completion.rs",
    "families/mthca/recv.rs",
    "families/mthca/send/",
    "families/mthca/shared.rs",
    "families/rxe/completion.rs",
    "families/rxe/layout.rs",
    "families/rxe/queues.rs",
    "families/rxe/recv.rs",
    "families/rxe/send/",
];
