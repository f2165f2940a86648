//! The same rules in the crates around the core.

use bareverbs_model::Model;

use crate::layers::{Layers, assert_one_way};
use crate::names::strays;
use crate::source;

/// Checks the crate in `folder`. Only the files in `tables` may name a family that is not theirs.
#[track_caller]
fn check(folder: &str, tables: &[&str], layers: Layers) {
    let sources = source::read(&format!("../{folder}/src"));
    let strays = strays(&sources, tables);
    assert!(strays.is_empty(), "ask for a property instead:\n{}", strays.join("\n"));
    assert_one_way(&sources, layers);
}

#[test]
fn the_linux_crate_keeps_to_its_table_and_its_layers() {
    const LAYERS: Layers = &[
        &["options", "channel", "dmabuf"],
        &["mirror"],
        &["background"],
        &["discovery"],
        &["families"],
        // A device starts its connection manager, which moves the device's QPs.
        &["uverbs", "cm", "vfio"],
        &["fork"],
        &["sys"],
        &["abi"],
        &["error", "selector"],
    ];
    check("os-linux", &["families/mod.rs"], LAYERS);
}

#[test]
fn the_hermit_crate_names_no_family_and_keeps_to_its_layers() {
    const LAYERS: Layers =
        &[&["open"], &["function"], &["memory", "clock"], &["machine"], &["card", "error"]];
    check("os-hermit", &[], LAYERS);
}

/// Its manifest is its only table.
#[test]
fn the_hermit_crate_has_a_default_feature_for_each_family_of_pci_cards() {
    let manifest = include_str!("../../../os-hermit/Cargo.toml");
    let defaults = manifest.lines().find(|line| line.starts_with("default = ")).unwrap();
    for name in Model::ALL.iter().map(|model| model.family().name()) {
        assert!(manifest.contains(&format!("\n{name} = [\"bareverbs/{name}\"]")), "{name}");
        assert!(defaults.contains(&format!("{name:?}")), "{name}");
    }
}

#[test]
fn the_model_keeps_to_its_table_and_its_layers() {
    const LAYERS: Layers = &[
        &["shared"],
        &["serve", "open", "pcap"],
        &["host", "slot"],
        // A fabric hands out cards, and a card holds on to its fabric.
        &["fabric", "card"],
        // The world keeps its pace, whose thread steps the world.
        &["world", "pace"],
        &["families", "families::*"],
        &["families::hcr"],
        &["families::mellanox"],
        &["function"],
        &["transport"],
        &["switch"],
        &["fault"],
        &["subnet"],
        &["spec", "figure", "personality", "foreign"],
        &[
            "families::Model",
            "families::names",
            "wire",
            "bus",
            "error",
            "violation",
            "lock",
            "time",
        ],
    ];
    // The layouts that the Mellanox families share are public under mlx4's name.
    let tables =
        ["families/mod.rs", "families/hcr/mod.rs", "families/mellanox/mod.rs", "personality.rs"];
    check("model", &tables, LAYERS);
}

#[test]
fn the_command_names_no_family_and_keeps_to_its_layers() {
    const LAYERS: Layers = &[
        &[
            "bench", "decode", "devices", "info", "pingpong", "rping", "run", "selftest", "serve",
            "usage", "testing",
        ],
        &["watch", "buffers", "libraries"],
        &["site"],
        &["lab"],
        &["link"],
        &["messenger"],
        &["route"],
        &["cards"],
        &["trace"],
        &["report"],
        &["failure", "logger", "numbers", "output", "servicing"],
    ];
    // A report is matched to a model, and kept free of addresses, by what each family's card says.
    check("cli", &["report/like.rs", "report/recording.rs"], LAYERS);
}
