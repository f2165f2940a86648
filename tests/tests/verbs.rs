//! Every verbs test, on every software card.

use std::process::ExitCode;

use bareverbs_tests::{cards, on_models, run};

fn main() -> ExitCode {
    run(&libtest_mimic::Arguments::from_args(), on_models(cards::ALL))
}
