//! The cards that can be built, by name.

use alloc::boxed::Box;
use core::fmt;
use core::str::FromStr;

use bareverbs::Guid;

use crate::function::FrontEnd;
use crate::switch::Switch;
use crate::{Error, bnxt_re, mlx4, mthca};

/// A kind of software card.
///
/// ```
/// use bareverbs_model::Model;
///
/// assert_eq!("Model:MLX4".parse(), Ok(Model::Mlx4));
/// assert_eq!(Model::Mlx4.to_string(), "model:mlx4");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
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
    Mlx4,
    /// A Mellanox InfiniHost III Ex that acts as a Tavor, with its contexts in its own memory.
    ///
    /// It and the mem-free card have RC, UC and UD, the two management queue pairs, shared receive
    /// queues, multicast, path migration and completion queues that can be resized. Commands end by
    /// polling or by event, on MSI-X or INTx. They have no XRC, memory window, reliable datagram or
    /// checksum offload, and the largest MTU is 2048. The limits on live objects are those of mlx4,
    /// and a work queue holds at most 16,384 requests.
    MthcaTavor,
    /// A mem-free Mellanox InfiniHost III Ex.
    MthcaArbel,
    /// A Broadcom NetXtreme of generation P5, with RoCE over Ethernet.
    ///
    /// It is one physical function, with one Ethernet port. It has RC, UD and QP1 over RoCE v1 and
    /// v2 (IPv4 and IPv6), shared receive queues, completion queues that can be resized, windows,
    /// fast registration and atomics. Its Ethernet side has filters, checksums, TCP segmentation,
    /// VLAN tags and jumbo frames. Its only interrupts are MSI-X.
    ///
    /// It has no UC, raw queue pair, multicast, variable-size request, push doorbell or virtual
    /// function, and no P4 or P7 variant. It accepts settings for receive-side scaling, interrupt
    /// coalescing and congestion control, and ignores them. Of the counters, those of the Ethernet
    /// port and of retransmissions stay at zero. It holds at most 8,192 queue pairs, 16,384
    /// completion queues, and 65,536 keys and address handles.
    ///
    /// The firmware has two channels. In faults and in `Card::take_commands`, a register request
    /// (HWRM) has its own number, and a RoCE command has `0x8000` added to its opcode.
    BnxtRe,
}

/// Plugs a new card with this node GUID into the switch. The seed is for its faults.
type Build = fn(&CardSpec, Guid, u64, &mut Switch) -> Result<Box<dyn FrontEnd>, Error>;

struct Row {
    name: &'static str,
    description: &'static str,
    max_ports: u8,
    build: Build,
}

const PREFIX: &str = "model:";

impl Model {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Mlx4, Self::MthcaTavor, Self::MthcaArbel, Self::BnxtRe];

    const fn row(self) -> Row {
        match self {
            Self::Mlx4 => Row {
                name: "model:mlx4",
                description: "Mellanox ConnectX-3, InfiniBand",
                max_ports: 2,
                build: mlx4::build,
            },
            Self::MthcaTavor => Row {
                name: "model:mthca-tavor",
                description: "Mellanox InfiniHost III Ex in Tavor mode, InfiniBand",
                max_ports: 2,
                build: mthca::build,
            },
            Self::MthcaArbel => Row {
                name: "model:mthca-arbel",
                description: "Mellanox InfiniHost III Ex, mem-free, InfiniBand",
                max_ports: 2,
                build: mthca::build,
            },
            Self::BnxtRe => Row {
                name: "model:bnxt_re",
                description: "Broadcom NetXtreme BCM57508, RoCE",
                max_ports: 1,
                build: bnxt_re::build,
            },
        }
    }

    /// The name by which users ask for it.
    pub const fn name(self) -> &'static str {
        self.row().name
    }

    /// The card that it stands for, in a few words.
    pub const fn description(self) -> &'static str {
        self.row().description
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Model {
    type Err = UnknownModel;

    /// Takes a name in any letter case, with or without `model:`.
    fn from_str(text: &str) -> Result<Self, UnknownModel> {
        let is = |name: &str| name.eq_ignore_ascii_case(text.trim());
        let named = |model: &Self| is(model.name()) || is(&model.name()[PREFIX.len()..]);
        Self::ALL.iter().copied().find(named).ok_or(UnknownModel)
    }
}

/// A name that is no [`Model`]'s. Its message lists the names that are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownModel;

impl fmt::Display for UnknownModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no such model; the models are")?;
        for (index, model) in Model::ALL.iter().enumerate() {
            write!(f, "{} {model}", if index == 0 { "" } else { "," })?;
        }
        Ok(())
    }
}

impl core::error::Error for UnknownModel {}

/// A card to be built. A family ignores the options that it has no use for.
///
/// ```
/// use bareverbs_model::{CardSpec, Fabric, Model};
///
/// let card = Fabric::new().add(CardSpec::new(Model::Mlx4).ports(2).large_entries(false))?;
/// assert_eq!(card.model(), Model::Mlx4);
/// # Ok::<(), bareverbs_model::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct CardSpec {
    pub(crate) model: Model,
    pub(crate) ports: u8,
    pub(crate) large_entries: bool,
    pub(crate) blueflame: bool,
    pub(crate) firmware_pages: u16,
    pub(crate) command_log: usize,
}

impl CardSpec {
    /// A card with every option at its default.
    pub const fn new(model: Model) -> Self {
        Self {
            model,
            ports: 1,
            large_entries: true,
            blueflame: true,
            firmware_pages: 64,
            command_log: 1024,
        }
    }

    /// The number of ports: 1 (the default) or 2.
    pub const fn ports(self, ports: u8) -> Self {
        Self { ports, ..self }
    }

    /// Whether the card offers completion and event entries of 64 bytes. By default it does.
    pub const fn large_entries(self, large_entries: bool) -> Self {
        Self { large_entries, ..self }
    }

    /// Whether the card offers BlueFlame. By default it does.
    pub const fn blueflame(self, blueflame: bool) -> Self {
        Self { blueflame, ..self }
    }

    /// The pages of 4 KiB that the firmware asks for. The default is 64; real cards want thousands.
    pub const fn firmware_pages(self, firmware_pages: u16) -> Self {
        Self { firmware_pages, ..self }
    }

    /// How many of the latest firmware commands are kept. The default is 1024.
    pub const fn command_log(self, command_log: usize) -> Self {
        Self { command_log, ..self }
    }

    pub(crate) fn build(
        &self,
        guid: Guid,
        seed: u64,
        switch: &mut Switch,
    ) -> Result<Box<dyn FrontEnd>, Error> {
        let row = self.model.row();
        if !(1..=row.max_ports).contains(&self.ports) {
            return Err(Error::Port { port: self.ports, last: row.max_ports });
        }
        (row.build)(self, guid, seed, switch)
    }
}

impl From<Model> for CardSpec {
    fn from(model: Model) -> Self {
        Self::new(model)
    }
}
