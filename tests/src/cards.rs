//! The software cards, and their hosts, that every test runs on. A new family is one more row.

use bareverbs::hal::Interrupt;
use bareverbs::{Features, Profile};
use bareverbs_model::{CardSpec, HostOptions, Model};

/// One way to set up the two ends of a test.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// What its tests' names start with.
    pub name: &'static str,
    /// The kind of card.
    pub model: Model,
    /// The card.
    pub card: CardSpec,
    /// The machine around it.
    pub host: HostOptions,
    /// What the driver opens it for.
    pub profile: Profile,
    /// The port that carries the traffic.
    pub port: u8,
    /// Whether both ends are on one card.
    pub loopback: bool,
    /// Whether a low-latency queue pair writes its requests to the card's registers.
    pub pushes: bool,
    /// Whether it also runs `shared::long`. One row for each kind of ring is enough.
    pub long: bool,
    /// The features that it does not offer. It must offer all others.
    pub lacks: Features,
}

impl Row {
    /// Two cards with every option at its default.
    const fn new(name: &'static str, model: Model, lacks: Features) -> Self {
        // Only a kernel offers these.
        let lacks = lacks.union(Features::ON_DEMAND).union(Features::DMA_BUF);
        let (card, host, profile) = (CardSpec::new(model), HostOptions::new(), Profile::new());
        Self {
            name,
            model,
            card,
            host,
            profile,
            port: 1,
            loopback: false,
            long: true,
            pushes: false,
            lacks,
        }
    }
}

/// Completions of 64 bytes, BlueFlame, MSI-X and pages of 4 KiB.
const MLX4: Row = Row { pushes: true, ..Row::new("mlx4", Model::Mlx4, Features::empty()) };

/// RoCE v2 between link-local addresses. Its rings are those of `MLX4`.
const MLX4_ROCE: Row =
    Row { pushes: true, ..Row::new("mlx4-roce", Model::Mlx4Roce, Features::PATH_MIGRATION) };

/// A virtual port, BlueFlame, MSI-X and pages of 4 KiB.
const MLX5: Row = Row { pushes: true, ..Row::new("mlx5", Model::Mlx5, Features::SEND_DRAIN) };
/// RoCE v2 between link-local addresses. Its rings are those of `MLX5`.
const MLX5_ROCE: Row = Row {
    pushes: true,
    ..Row::new("mlx5-roce", Model::Mlx5Roce, Features::SEND_DRAIN.union(Features::PATH_MIGRATION))
};

/// What no InfiniHost offers.
const BEYOND_MTHCA: Features = Features::XRC
    .union(Features::WINDOWS_TYPE_1)
    .union(Features::WINDOWS_TYPE_2)
    .union(Features::INVALIDATE)
    .union(Features::REREGISTER)
    .union(Features::TIMESTAMPS);
const TAVOR: Row = Row::new("mthca-tavor", Model::MthcaTavor, BEYOND_MTHCA);
const ARBEL: Row = Row::new("mthca-arbel", Model::MthcaArbel, BEYOND_MTHCA);

/// RoCE v2 between link-local addresses, with MSI-X and pages of 4 KiB.
const BNXT_RE: Row = Row::new(
    "bnxt_re",
    Model::BnxtRe,
    (Features::UNRELIABLE.union(Features::XRC).union(Features::MULTICAST))
        .union(Features::REREGISTER)
        .union(Features::PATH_MIGRATION)
        .union(Features::SEND_DRAIN)
        .union(Features::TIMESTAMPS),
);

/// Every row.
pub const ALL: &[Row] = &[
    MLX4,
    Row {
        name: "mlx4-plain-16k",
        card: MLX4.card.large_entries(false).blueflame(false),
        host: MLX4.host.page_size(16 << 10).interrupt(Interrupt::Pin),
        pushes: false,
        long: false,
        ..MLX4
    },
    Row {
        name: "mlx4-loopback-64k",
        card: MLX4.card.ports(2),
        host: MLX4.host.page_size(64 << 10).interrupt(Interrupt::None),
        port: 2,
        loopback: true,
        long: false,
        ..MLX4
    },
    MLX4_ROCE,
    MLX5,
    MLX5_ROCE,
    Row {
        name: "mlx5-early-loopback-64k",
        card: MLX5.card.early_firmware(true).blueflame(false),
        host: MLX5.host.page_size(64 << 10).interrupt(Interrupt::None),
        pushes: false,
        loopback: true,
        long: false,
        ..MLX5
    },
    TAVOR,
    ARBEL,
    Row {
        name: "mthca-tavor-pin-16k",
        card: TAVOR.card.ports(2),
        host: TAVOR.host.page_size(16 << 10).interrupt(Interrupt::Pin),
        port: 2,
        long: false,
        ..TAVOR
    },
    Row {
        name: "mthca-arbel-loopback-64k",
        card: ARBEL.card.ports(2),
        host: ARBEL.host.page_size(64 << 10).interrupt(Interrupt::None),
        port: 2,
        loopback: true,
        long: false,
        ..ARBEL
    },
    BNXT_RE,
    Row {
        name: "bnxt_re-ipv4-loopback-64k",
        host: BNXT_RE.host.page_size(64 << 10).interrupt(Interrupt::None),
        profile: BNXT_RE
            .profile
            .ipv4(Some(std::net::Ipv4Addr::new(192, 0, 2, 1)))
            .ethernet_mtu(9000),
        loopback: true,
        long: false,
        ..BNXT_RE
    },
];

// Every model has a row that runs every test.
const _: () = {
    let (mut covered, mut index) = (0u32, 0);
    while index < ALL.len() {
        covered |= (ALL[index].long as u32) << ALL[index].model as u32;
        index += 1;
    }
    assert!(covered.count_ones() as usize == Model::ALL.len(), "a model has no row");
};
