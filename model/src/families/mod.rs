//! The table of software cards: the one place where neutral code meets their families.
//!
//! A family is a folder that implements [`FrontEnd`], and a row here for each kind of card that it
//! can be. `mellanox` is what all of that maker's cards share, and `hcr` what those with its command
//! register share.

mod bnxt_re;
mod hcr;
mod mellanox;
mod mlx4;
mod mlx5;
mod mthca;
pub(crate) mod names;

use alloc::boxed::Box;

use bareverbs::{Family, Guid};
pub use names::UnknownModel;

use crate::function::FrontEnd;
use crate::switch::Switch;
use crate::{CardSpec, Error, Figure};

/// Makes [`Model`] of each variant and its [`Row`].
macro_rules! table {
    (
        $($(#[$doc:meta])* $model:ident = $row:path;)*
        [$($(#[$served_doc:meta])* $served:ident = $served_row:path;)*]
    ) => {
        /// A kind of software card.
        ///
        /// ```
        /// use bareverbs_model::Model;
        ///
        /// assert_eq!("Model:MLX4".parse(), Ok(Model::Mlx4));
        /// assert_eq!(Model::Mlx4.to_string(), "model:mlx4");
        /// assert_eq!(Model::Mlx4.family(), bareverbs::Family::Mlx4);
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Model {
            $($(#[$doc])* $model,)*
            $($(#[$served_doc])* $served,)*
        }

        impl Model {
            /// Every kind that our own drivers open.
            pub const ALL: &[Self] = &[$(Self::$model),*];
            /// The other kinds, which only a guest's driver can bring up.
            pub const SERVED_ONLY: &[Self] = &[$(Self::$served),*];

            const fn row(self) -> &'static Row {
                match self {
                    $(Self::$model => &$row,)*
                    $(Self::$served => &$served_row,)*
                }
            }
        }
    };
}

table! {
    /// A Mellanox ConnectX-3 on InfiniBand.
    ///
    /// It has RC, UC, UD and XRC, the two management queue pairs, shared receive queues, multicast,
    /// path migration, windows of types 1 and 2, fast registration and re-registration. Completion
    /// queues can be resized, moderated and timestamped, with entries of 32 or 64 bytes. Pages go
    /// from 4 KiB to 2 GiB. Commands end by polling or by event, on MSI-X or INTx. It takes
    /// BlueFlame bursts, and reads ahead in send queues.
    ///
    /// It has no Ethernet port, virtual function, flow steering, counter set, masked atomic or
    /// offload, and does not advertise them. However large a driver makes its tables, a card holds
    /// at most 65,536 queues of each kind and 524,288 keys.
    Mlx4 = mlx4::CONNECTX_3;
    /// A Mellanox InfiniHost III Ex that acts as a Tavor, with its contexts in its own memory.
    ///
    /// It and the mem-free card have RC, UC and UD, the two management queue pairs, shared receive
    /// queues, multicast, path migration and completion queues that can be resized. Commands end by
    /// polling or by event, on MSI-X or INTx. They have no XRC, memory window, reliable datagram or
    /// checksum offload, and the largest MTU is 2048. The limits on live objects are those of mlx4,
    /// and a work queue holds at most 16,384 requests.
    MthcaTavor = mthca::TAVOR;
    /// A mem-free Mellanox InfiniHost III Ex.
    MthcaArbel = mthca::ARBEL;
    /// A Broadcom NetXtreme of generation P5, with RoCE over Ethernet.
    ///
    /// It is one physical function, with one Ethernet port. It has RC, UD and QP1 over RoCE v1 and
    /// v2 (IPv4 and IPv6), shared receive queues, completion queues that can be resized, windows,
    /// fast registration and atomics. Its Ethernet side has filters, checksums, TCP segmentation,
    /// VLAN tags and jumbo frames. Its only interrupts are MSI-X.
    ///
    /// It has no UC, raw queue pair, multicast, variable-size request, push doorbell or virtual
    /// function, and no P4 variant. It accepts settings for receive-side scaling, interrupt
    /// coalescing and congestion control, and ignores them. Of the counters, those of the Ethernet
    /// port and of retransmissions stay at zero. It holds at most 8,192 queue pairs, 16,384
    /// completion queues, and 65,536 keys and address handles.
    ///
    /// The firmware has two channels. In faults and in `Card::take_commands`, a register request
    /// (HWRM) has its own number, and a RoCE command has `0x8000` added to its opcode.
    BnxtRe = bnxt_re::BCM57508;
    /// An NVIDIA (Mellanox) ConnectX-4 on InfiniBand.
    ///
    /// It is one physical function, with one port. It has RC, UC, UD and XRC, the two management
    /// queue pairs, shared receive queues, multicast, path migration, atomics, BlueFlame, and UMRs
    /// for windows and regions. Completion queues can be resized and moderated, and have timestamped
    /// entries of 64 or 128 bytes, in either version. Its firmware asks for pages as objects are
    /// made, and offers them back as they go. Its only interrupts are MSI-X.
    ///
    /// No operation can wait for a missing page, so it takes a dma-buf only while that stays in
    /// place. It has no DC, DEVX, virtual function, signature, data in a CQE or compressed CQE, and
    /// does not advertise them. Of the counters, only the port's move. It holds at most 262,144
    /// queues of each kind, and 1,048,576 keys.
    Mlx5 = mlx5::INFINIBAND;
    /// The same card with an Ethernet port, for RoCE v1 and v2.
    ///
    /// Its Ethernet side has flow tables, checksums, TCP segmentation, VLAN tags and jumbo frames.
    /// Flows match on the Ethernet header and the IP protocol, and each goes to the first queue of
    /// its table.
    Mlx5Roce = mlx5::ROCE;
    /// A Mellanox ConnectX-3 Pro whose ports are cabled to Ethernet, for RoCE v1 and v2.
    ///
    /// Each port can be either kind, senses its [cable](CardSpec::cables), and has a link once the
    /// driver has chosen that kind. Its Ethernet side has MAC, VLAN and multicast filters, both
    /// older ways to steer frames, checksums on sending, TCP segmentation, VLAN tags and jumbo frames.
    /// It has no flow steering. Receive-side scaling gives every frame to the default
    /// queue, RoCE uses the first address of the MAC table, and the port's counters stay at zero.
    Mlx4Roce = mlx4::CONNECTX_3_PRO;
    [
        /// A NetXtreme of generation P7, which Linux knows from 6.8 on.
        ///
        /// It is [the P5](Self::BnxtRe) with the newer rings: WQEs of variable size, an MSN table,
        /// and doorbells that need the valid bit and the toggle. Its backing store and its Ethernet
        /// completions keep the P5's formats, which a real card need not offer.
        BnxtReP7 = bnxt_re::BCM57608;
    ]
}

// Every family has a software card, but for Soft-RoCE, which is software already.
const _: () = {
    let (mut covered, mut index) = (1u32 << Family::Rxe as u32, 0);
    while index < Model::ALL.len() {
        covered |= 1 << Model::ALL[index].family() as u32;
        index += 1;
    }
    assert!(covered.count_ones() as usize == Family::ALL.len(), "a family has no row");
};

/// All that neutral code knows of one kind of card.
struct Row {
    name: &'static str,
    description: &'static str,
    family: Family,
    max_ports: u8,
    /// See [`Model::has_receive_doorbell`].
    has_receive_doorbell: bool,
    figures: &'static [Figure],
    build: Build,
}

/// Plugs a new card with this node GUID into the switch. The seed is for its faults.
type Build = fn(&CardSpec, Guid, u64, &mut Switch) -> Result<Box<dyn FrontEnd>, Error>;

impl Model {
    /// The name by which users ask for it.
    pub const fn name(self) -> &'static str {
        self.row().name
    }

    /// The card that it stands for, in a few words.
    pub const fn description(self) -> &'static str {
        self.row().description
    }

    /// The family whose driver opens it.
    pub const fn family(self) -> Family {
        self.row().family
    }

    /// The figures that it [takes](CardSpec::figures), each at its largest value.
    pub const fn figures(self) -> &'static [Figure] {
        self.row().figures
    }

    /// Whether the card learns of a posted receive from a register write. The others read a
    /// doorbell record in memory.
    #[doc(hidden)]
    pub const fn has_receive_doorbell(self) -> bool {
        self.row().has_receive_doorbell
    }
}

/// Builds the card that `spec` describes. The rest is as for [`Build`].
pub(crate) fn build(
    spec: &CardSpec,
    guid: Guid,
    seed: u64,
    switch: &mut Switch,
) -> Result<Box<dyn FrontEnd>, Error> {
    let row = spec.model.row();
    if !(1..=row.max_ports).contains(&spec.ports) {
        return Err(Error::Port { port: spec.ports, last: row.max_ports });
    }
    spec.check_figures(row.figures)?;
    (row.build)(spec, guid, seed, switch)
}
