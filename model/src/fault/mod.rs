//! Faults that a test injects into a card or its packets.

mod armed;
mod text;

use core::time::Duration;

use bareverbs::Status;

pub(crate) use armed::{Faults, tally};
pub use text::{FaultSpec, ParseFaultError};

/// Something that goes wrong in a card, its host or its link.
///
/// Each kind has its own *occasions*, which [`When`] counts. If two faults that exclude each other
/// fall on one occasion, such as a packet's loss and its duplication, the one armed first strikes.
///
/// ```
/// use bareverbs_model::{Fabric, Fault, Model, When};
///
/// let card = Fabric::new().add(Model::BnxtRe)?;
/// let device = card.open()?;
/// card.inject(Fault::CommandStatus { opcode: None, status: 1 }, When::Nth(1));
/// assert!(device.create_cq(16).is_err());
/// assert!(device.create_cq(16).is_ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// A firmware command does nothing, and ends with `status`.
    CommandStatus {
        /// The command to fail, or `None` for any.
        opcode: Option<u16>,
        /// The family's code for the failure. In every family, 1 is a general one.
        status: u8,
    },
    /// A firmware command waits until the faults are cleared, and then runs and answers late.
    CommandHang {
        /// The command to hold, or `None` for any.
        opcode: Option<u16>,
    },
    /// The [`Host`](crate::Host) refuses a DMA block, a mapping or private memory.
    Allocation,
    /// One of the card's reads or writes of memory fails.
    Dma,
    /// The card is pulled out just before a register access, and reads as all ones from then on.
    Removal,
    /// The card reports a fatal error on taking a send request or a receive, and stops.
    Fatal,
    /// A send request fails with this status instead of running. A family that has no code for
    /// the status reports its nearest: on bnxt_re, `LocalAccess` becomes `LocalProtection`, and
    /// `RemoteAborted` becomes `RemoteOperation`.
    SendStatus(Status),
    /// A receive fails with this status when a message takes it, or with the family's nearest.
    /// A reliable sender fails too. On bnxt_re a sender's status becomes `LocalOperation`.
    ReceiveStatus(Status),
    /// A completion entry has the right owner bit and is otherwise random.
    MalformedCqe,
    /// A completion queue overruns as if it were full when an entry is due.
    CqOverrun,
    /// An interrupt is not delivered.
    LostInterrupt,
    /// The card interrupts for no reason on taking a send request or a receive.
    SpuriousInterrupt,
    /// A port's link goes down as it sends a packet, and comes back after this long.
    LinkFlap(Duration),
    /// A packet never arrives.
    PacketLoss,
    /// A packet arrives twice.
    PacketDuplication,
    /// The next packet for the same port overtakes a packet.
    PacketReordering,
    /// One bit of a packet is flipped, for the receiver's CRC check to find.
    PacketCorruption,
}

impl Fault {
    /// Whether it befalls a packet on its way.
    pub(crate) fn is_mishap(self) -> bool {
        use Fault::{PacketCorruption, PacketDuplication, PacketLoss, PacketReordering};
        matches!(self, PacketLoss | PacketDuplication | PacketReordering | PacketCorruption)
    }

    /// Whether its occasions are packets, which the switch counts.
    pub(crate) fn is_on_the_wire(self) -> bool {
        self.is_mishap() || matches!(self, Self::LinkFlap(_))
    }
}

/// On which of its occasions a [`Fault`] strikes.
///
/// ```
/// use bareverbs_model::{Fabric, FabricOptions, Fault, Model, When};
///
/// let outcomes = |seed| -> Result<Vec<bool>, bareverbs_model::Error> {
///     let card = Fabric::with(FabricOptions::new().seed(seed)).add(Model::Mlx4)?;
///     let device = card.open()?;
///     card.inject(Fault::Allocation, When::Rate(0.1));
///     Ok((0..50).map(|_| device.create_cq(16).is_ok()).collect())
/// };
/// assert_eq!(outcomes(7)?, outcomes(7)?);
/// assert_ne!(outcomes(7)?, outcomes(8)?);
/// # Ok::<(), bareverbs_model::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum When {
    /// On this one alone, counting the next as 1. There is none with the number 0.
    Nth(u64),
    /// On each with this probability, drawn from the fabric's seed: none at 0, all from 1 up.
    Rate(f64),
    /// On all.
    Always,
}
