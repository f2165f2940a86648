//! A few episodes on each software card.

use bareverbs_model::Model;
use bareverbs_sim::{Counts, episode};

fn run(model: Model, seeds: impl IntoIterator<Item = u64>) -> Counts {
    let mut counts = Counts::default();
    for seed in seeds {
        episode(model, seed, false, &mut counts).unwrap_or_else(|failure| panic!("{failure}"));
    }
    counts
}

#[test]
fn random_programs_agree_with_the_reference() {
    for &model in Model::ALL {
        let counts = run(model, 1..=3);
        for what in ["messages checked", "reads and atomics checked", "flushes", "faults struck"] {
            assert!(counts.of(what) > 20, "{model} has too few {what}:\n{counts}");
        }
    }
}

#[test]
fn handles_and_keys_end_in_any_order_as_the_reference_says() {
    for &model in Model::ALL {
        // The last two seeds of every six give lifetime episodes.
        let counts = run(model, (0..60).filter(|seed| seed % 6 >= 4));
        for what in [
            "accesses checked",
            "revoked keys refused",
            "handles dropped under a request",
            "datagrams checked",
            "causes of events checked",
            "waits on silent requests",
            "censuses",
        ] {
            assert!(counts.of(what) > 2, "{model} has too few {what}:\n{counts}");
        }
    }
}

#[test]
fn a_seed_gives_the_same_episode_again() {
    assert_eq!(run(Model::Mlx4, [4, 6]), run(Model::Mlx4, [4, 6]));
}
