//! What each family adds to the kernel's commands.

use std::any::Any;

use bareverbs::backend::{
    CqSpec, Id, NewAddress, NewRing, QpRings, QpSpec, SharedRing, SrqSpec, Transition,
};
use bareverbs::{DeviceInfo, Gid, Path, QpAttributes, Result};

use super::{ClockPage, Handle, Session};
use crate::abi::verbs::{
    CreateCq, CreateQp, CreateSrq, CreateXrcSrq, ModifyQp, ModifySrq, MrReply, QpReply, RegMr,
    SrqReply,
};

/// How a family's card and kernel driver depart from the rest, in ways that the neutral code makes
/// up for. It has no default, so that each family answers every question.
#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    /// The card flushes a QP some time after the command that fails it has returned. A reset before
    /// the last-receive event would lose the shared receive that a message was arriving in.
    pub flushes_late: bool,
    /// The kernel may raise the last-receive event more than once for one failure.
    pub repeats_last_receive: bool,
    /// The poller writes flush completions itself, and so has to raise their CQ events too.
    pub flushes_in_software: bool,
    /// The kernel may get a QP's reset wrong, unless another follows it.
    pub needs_second_reset: bool,
    /// The kernel chooses a region's page size by the CPU's address alone, and so may choose any.
    pub chooses_pages_by_cpu_address: bool,
    /// Its CQEs can carry the clock that the kernel describes.
    pub has_timestamps: bool,
}

/// A family's side of one context. It outlives every object, and does not move.
///
/// A method that is given a command gets it with its neutral part filled in. It adjusts that where
/// its driver needs it, and sends it with the driver's own part. The provided methods are for
/// commands that have no such part: they do just what the kernel's ABI says.
///
/// # Safety
///
/// Rings stay valid for as long as the memory that is returned with them, and are the ones that the
/// card uses for their queue.
pub unsafe trait Provider: Send + Sync + 'static {
    fn quirks(&self) -> Quirks;

    /// Corrects what the kernel says of the device, and adds the features that it has no flag for.
    fn describe(&self, info: &mut DeviceInfo);

    /// How many low bits tell apart the keys of queue pairs, and those of XRC shared receive queues.
    fn key_bits(&self) -> (u32, u32);

    /// Whether the driver registers a dma-buf on a card that has page faults. Its exporter may move it.
    fn takes_dmabufs(&self) -> bool {
        false
    }

    /// The card's clock, if the driver lets programs read it.
    fn clock(&self) -> Option<&ClockPage> {
        None
    }

    fn create_pd(&self) -> Result<Handle>;

    fn register(&self, session: &Session, command: &RegMr) -> Result<MrReply> {
        session.call_pinning(command, &(), command.length as usize).map(|(reply, ())| reply)
    }

    fn create_cq(
        &self,
        command: CreateCq,
        spec: &CqSpec,
    ) -> Result<(Handle, Box<dyn CqRings>, NewRing)>;

    fn create_qp(&self, command: CreateQp, spec: &QpSpec) -> Result<QpParts>;

    fn create_xrc_receiver(&self, session: &Session, command: &CreateQp) -> Result<QpReply> {
        session.call(command)
    }

    /// Takes a queue pair one step on. `command` is that step, encoded.
    fn modify_qp(&self, qp: &Handle, _step: &Transition<'_>, command: ModifyQp) -> Result<()> {
        qp.session.call(&command)
    }

    /// Does what the driver leaves undone when a queue pair joins a multicast group.
    fn join(&self, _qp: Id, _group: Gid) -> Result<()> {
        Ok(())
    }

    /// Undoes [`join`](Self::join).
    fn leave(&self, _qp: Id, _group: Gid) {}

    /// Corrects what the kernel says of a queue pair.
    fn correct_query(&self, _attributes: &mut QpAttributes) {}

    fn create_srq(&self, command: SrqCommand, spec: &SrqSpec) -> Result<SrqParts>;

    fn modify_srq(&self, srq: &Handle, command: &ModifySrq) -> Result<()> {
        srq.session.call(command)
    }

    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress>;
}

/// The memory of a completion queue.
pub trait CqRings: Send + Sync {
    /// As [`CqObject::resize`](bareverbs::backend::CqObject::resize).
    fn resize(&mut self, cq: &Handle, capacity: u32) -> Result<NewRing>;

    /// Lets go of the old ring.
    fn resized(&mut self, cq: &Handle);
}

#[derive(Debug)]
pub struct QpParts {
    pub handle: Handle,
    pub memory: Box<dyn Any + Send + Sync>,
    /// What its completions carry to name it.
    pub key: u32,
    pub rings: QpRings,
}

#[derive(Debug)]
pub struct SrqParts {
    pub handle: Handle,
    pub memory: Box<dyn Any + Send + Sync>,
    pub ring: SharedRing,
    pub sges: u32,
}

/// The command that creates a shared receive queue. Drivers see no difference between the two.
#[derive(Debug)]
pub struct SrqCommand {
    pub plain: CreateSrq,
    /// The handles of its XRC domain and its completion queue.
    pub(super) xrc: Option<(u32, u32)>,
}

impl SrqCommand {
    /// As [`Session::call_pinning`].
    pub fn send<Out: zerocopy::FromBytes + zerocopy::IntoBytes>(
        &self,
        session: &Session,
        driver: &(impl zerocopy::IntoBytes + zerocopy::Immutable),
        bytes: usize,
    ) -> Result<(SrqReply, Out)> {
        let Some((xrcd_handle, cq_handle)) = self.xrc else {
            return session.call_pinning(&self.plain, driver, bytes);
        };
        let CreateSrq { user_handle, pd_handle, max_wr, max_sge, .. } = self.plain;
        let srq_type = CreateXrcSrq::TYPE_XRC;
        let command = CreateXrcSrq {
            user_handle,
            srq_type,
            pd_handle,
            max_wr,
            max_sge,
            xrcd_handle,
            cq_handle,
            ..Default::default()
        };
        session.call_pinning(&command, driver, bytes)
    }
}
