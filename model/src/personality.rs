//! Software cards with the figures of real ones, from their owners' public logs.

use crate::{CardSpec, Figure, Model};

/// A model that reports what a real card does.
///
/// It has only the figures that the logs show. The rest, and all that the card does, are the model's.
///
/// ```
/// use bareverbs_model::{CardSpec, Fabric};
///
/// let card: CardSpec = "model:connectx-3".parse()?;
/// assert_eq!(Fabric::new().add(card)?.open()?.info().limits.srq_depth, 16383);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Personality {
    /// The name by which users ask for it.
    pub name: &'static str,
    /// The card that it stands for, in a few words.
    pub description: &'static str,
    /// The card.
    pub card: CardSpec,
}

macro_rules! set {
    ($($other:ident = $number:expr,)* $([$layout:ident: $($field:ident = $value:expr),+])*) => {
        &[
            $(Figure::new(Figure::$other, $number),)*
            $($(Figure::new(concat!(stringify!($layout), ".", stringify!($field)), $value),)+)*
        ]
    };
}

/// From `mlx4_core`'s debugging output, and `ibv_devinfo` in claudebarthels/infinity, issue 5.
const CONNECTX_3: &[Figure] = set! {
    [QueryFirmware: MAJOR = 2, MINOR = 33, SUBMINOR = 5100]
    [QueryDevice:
        SYSTEM_EQS = 1024, LOG_MAX_EQS = 9, LOG_RESERVED_EQS = 3, RESERVED_UARS = 2,
        LOG_RESERVED_MPTS = 8, LOG_RESERVED_MTTS = 6, LOG_MAX_QPS = 24, LOG_MAX_CQS = 24,
        LOG_MAX_SRQS = 24, LOG_MAX_SRQ_SIZE = 14, MIGRATION = 0]
};

/// From `mlx4_core`'s debugging output. It claims more BlueFlame registers than a page holds.
const CONNECTX: &[Figure] = set! {
    DEVICE = 0x673c, AUXILIARY_PAGES = 2155,
    [QueryFirmware: AREA_PAGES = 1542]
    [QueryDevice:
        AUXC_ENTRY = 1, LOG_RESERVED_MPTS = 4, LOG_BLUEFLAME_PER_PAGE = 8, WINDOWS = 0,
        TYPE_2_WINDOWS = 0, CQE_64 = 0, EQE_64 = 0, TIMESTAMPS = 0]
};

/// From `ib_mthca`'s debugging output.
const INFINIHOST_III: &[Figure] = set! {
    [QueryFirmware: AREA_PAGES = 1284]
    [QueryDevice: LOG_MAX_SRQS = 10, LOG_RESERVED_SRQS = 6, LOG_RESERVED_QPS = 10]
};

/// From `ibv_devinfo` in open-mpi/ompi, pull request 6137.
const CONNECTX_5: &[Figure] = set! {
    DEVICE = 0x1017,
    [Versions: MAJOR = 16, MINOR = 23, SUBMINOR = 1020]
    [Capabilities: LOG_MAX_CQS = 24, LOG_MAX_KEYS = 24, LOG_MAX_PDS = 24]
};

impl Personality {
    /// Every one.
    pub const ALL: &[Self] = &[
        Self::new("model:connectx", "Mellanox ConnectX, InfiniBand", Model::Mlx4, CONNECTX),
        Self::new("model:connectx-3", "Mellanox ConnectX-3, InfiniBand", Model::Mlx4, CONNECTX_3),
        Self::new(
            "model:connectx-3-pro",
            "Mellanox ConnectX-3 Pro, RoCE",
            Model::Mlx4Roce,
            CONNECTX_3,
        ),
        Self::new(
            "model:infinihost-iii",
            "Mellanox InfiniHost III, mem-free",
            Model::MthcaArbel,
            INFINIHOST_III,
        ),
        Self::new(
            "model:connectx-5",
            "NVIDIA (Mellanox) ConnectX-5, InfiniBand",
            Model::Mlx5,
            CONNECTX_5,
        ),
    ];

    const fn new(
        name: &'static str,
        description: &'static str,
        model: Model,
        figures: &'static [Figure],
    ) -> Self {
        Self { name, description, card: CardSpec::new(model).figures(figures) }
    }
}
