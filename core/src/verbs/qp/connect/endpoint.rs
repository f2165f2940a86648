//! What the two ends of a connection tell each other.

use crate::{Error, Gid, Lid, Mtu, Psn, Qpn, Result, RoceVersions};

/// What a peer needs to know to reach a queue pair.
#[derive(Clone, Copy, Debug, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Endpoint {
    /// Its port's LID. Unused on Ethernet.
    pub lid: Lid,
    /// Its port's GID.
    pub gid: Gid,
    /// Its number.
    pub qpn: Qpn,
    /// The first sequence number that it sends.
    pub psn: Psn,
    /// Its port's MTU.
    pub mtu: Mtu,
    /// How many reads and atomics it answers at a time.
    pub reads: u8,
    /// Its port's Ethernet address, where a peer cannot find that out by itself.
    pub mac: Option<[u8; 6]>,
    /// The RoCE versions that it can use with that GID. It is empty on InfiniBand, and for a peer
    /// that has not said. Both ends use the latest version that both have.
    pub roce: RoceVersions,
    /// Whether `mtu` and `reads` began as the guesses of [`new`](Self::new).
    pub(crate) is_guessed: bool,
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        let fields =
            |it: &Self| (it.lid, it.gid, it.qpn, it.psn, it.mtu, it.reads, it.mac, it.roce);
        fields(self) == fields(other)
    }
}

crate::layouts! {
    /// An [`Endpoint`] as it is sent.
    struct Wire[Endpoint::BYTES, Big] {
        VERSION: u8 = byte(0);
        MTU: u8 = byte(1);
        LID: Lid = half(2);
        QPN: Qpn = word(4);
        PSN: Psn = word(8);
        GID: Gid = bytes(12);
        READS: u8 = byte(28);
        ROCE: u8 = byte(29);
        MAC: [u8; 6] = bytes(30);
    }
}

impl Endpoint {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 36;
    const VERSION: u8 = 1;
    const GUESSED_MTU: Mtu = Mtu::B1024;
    const GUESSED_READS: u8 = 1;

    /// A peer known only by what `ibv_rc_pingpong` and its like exchange. It is taken to have an
    /// MTU of 1024, and to answer one read at a time. Those two are guesses, so until they are
    /// changed they limit no choice in [`connect_with`](crate::QpControl::connect_with).
    pub fn new(lid: Lid, gid: Gid, qpn: Qpn, psn: Psn) -> Self {
        let (mtu, reads, roce) = (Self::GUESSED_MTU, Self::GUESSED_READS, RoceVersions::empty());
        Self { lid, gid, qpn, psn, mtu, reads, mac: None, roce, is_guessed: true }
    }

    /// Its MTU, unless that is a guess.
    pub(super) fn stated_mtu(&self) -> Option<Mtu> {
        Some(self.mtu).filter(|&mtu| !self.is_guessed || mtu != Self::GUESSED_MTU)
    }

    /// Its number of reads, unless that is a guess.
    pub(super) fn stated_reads(&self) -> Option<u8> {
        Some(self.reads).filter(|&reads| !self.is_guessed || reads != Self::GUESSED_READS)
    }

    /// Finishes one that has been decoded. No encoding marks guesses, so they are known by their values.
    pub(super) fn decoded(self) -> Self {
        let is_guessed = (self.mtu, self.reads) == (Self::GUESSED_MTU, Self::GUESSED_READS);
        Self { is_guessed: is_guessed && self.roce.is_empty(), ..self }
    }

    /// The form to send to a peer, the same on every CPU and in every release.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let wire = Wire::ZERO
            .with(Wire::VERSION, Self::VERSION)
            .with(Wire::MTU, self.mtu.code())
            .with(Wire::LID, self.lid)
            .with(Wire::QPN, self.qpn)
            .with(Wire::PSN, self.psn)
            .with(Wire::GID, self.gid)
            .with(Wire::READS, self.reads)
            .with(Wire::ROCE, self.roce.bits())
            .with(Wire::MAC, self.mac.unwrap_or_default());
        wire.0
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wire = Wire(bytes.try_into().map_err(|_| Error::Invalid("an endpoint has 36 bytes"))?);
        if wire.get(Wire::VERSION) != Self::VERSION {
            return Err(Error::Invalid("an endpoint starts with the version 1"));
        }
        Ok(Self {
            mtu: Mtu::from_code(wire.get(Wire::MTU))
                .ok_or(Error::Invalid("an endpoint's MTU has a code from 1 to 5"))?,
            reads: wire.get(Wire::READS),
            mac: Some(wire.get(Wire::MAC)).filter(|&mac| mac != [0; 6]),
            roce: RoceVersions::from_bits_truncate(wire.get(Wire::ROCE)),
            ..Self::new(
                wire.get(Wire::LID),
                wire.get(Wire::GID),
                wire.get(Wire::QPN),
                wire.get(Wire::PSN),
            )
        }
        .decoded())
    }
}
