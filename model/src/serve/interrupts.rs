//! A card's interrupts, as the eventfds of VFIO.

use std::fs::File;
use std::io::{self, Write};
use std::vec::Vec;

use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_AUTOMASKED, VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_INFO_MASKABLE,
    VFIO_IRQ_SET_ACTION_MASK, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_ACTION_UNMASK,
    VFIO_IRQ_SET_DATA_EVENTFD, VFIO_IRQ_SET_DATA_NONE, VFIO_PCI_ERR_IRQ_INDEX,
    VFIO_PCI_INTX_IRQ_INDEX, VFIO_PCI_MSIX_IRQ_INDEX,
};

const ASSIGN: u32 = VFIO_IRQ_SET_ACTION_TRIGGER | VFIO_IRQ_SET_DATA_EVENTFD;
const DISABLE: u32 = VFIO_IRQ_SET_ACTION_TRIGGER | VFIO_IRQ_SET_DATA_NONE;
const MASK: u32 = VFIO_IRQ_SET_ACTION_MASK | VFIO_IRQ_SET_DATA_NONE;
const UNMASK: u32 = VFIO_IRQ_SET_ACTION_UNMASK | VFIO_IRQ_SET_DATA_NONE;

#[derive(Default)]
pub(super) struct Interrupts {
    intx: [Option<File>; 1],
    asserted: bool,
    /// An eventfd has no level. So INTx masks itself when it signals, and signals again if the pin
    /// is still asserted when the guest unmasks it.
    masked: bool,
    msix: Vec<Option<File>>,
    /// A software link has no errors to signal, but QEMU warns of a device that could not.
    link_error: [Option<File>; 1],
}

/// How many interrupts a card with that many MSI-X vectors has at one of VFIO's indexes, and their
/// flags.
pub(super) fn describe(msix_vectors: u16, index: u32) -> (u32, u32) {
    let (count, flags) = match index {
        VFIO_PCI_INTX_IRQ_INDEX => (1, VFIO_IRQ_INFO_MASKABLE | VFIO_IRQ_INFO_AUTOMASKED),
        VFIO_PCI_MSIX_IRQ_INDEX => (msix_vectors.into(), 0),
        VFIO_PCI_ERR_IRQ_INDEX => (1, 0),
        _ => (0, 0),
    };
    (count, flags | VFIO_IRQ_INFO_EVENTFD)
}

impl Interrupts {
    pub(super) fn new(msix_vectors: u16) -> Self {
        Self { msix: (0..msix_vectors).map(|_| None).collect(), ..Self::default() }
    }

    /// Carries out a `SET_IRQS` request.
    pub(super) fn configure(
        &mut self,
        index: u32,
        flags: u32,
        (start, count): (u32, u32),
        files: Vec<File>,
    ) -> io::Result<()> {
        let is_intx = index == VFIO_PCI_INTX_IRQ_INDEX;
        let all = match index {
            VFIO_PCI_INTX_IRQ_INDEX => &mut self.intx[..],
            VFIO_PCI_MSIX_IRQ_INDEX => &mut self.msix[..],
            VFIO_PCI_ERR_IRQ_INDEX => &mut self.link_error[..],
            _ => &mut [],
        };
        match flags {
            DISABLE if count == 0 => all.fill_with(|| None),
            ASSIGN => {
                let named = all.get_mut(start as usize..).and_then(|v| v.get_mut(..count as usize));
                let named = named.ok_or_else(|| io::Error::other("there is no such vector"))?;
                // A write that could block would stop the whole fabric.
                files.iter().try_for_each(|file| rustix::io::ioctl_fionbio(file, true))?;
                // A request with no descriptors takes the vectors' own away.
                let mut files = files.into_iter();
                named.fill_with(|| files.next());
            }
            MASK | UNMASK if is_intx => {}
            _ => return Err(io::Error::other("the card does not support that")),
        }
        if is_intx {
            self.masked = flags == MASK;
            self.set_intx(self.asserted);
        }
        Ok(())
    }

    pub(super) fn set_intx(&mut self, asserted: bool) {
        self.asserted = asserted;
        if let [Some(event)] = &self.intx
            && asserted
            && !self.masked
        {
            self.masked = true;
            signal(event);
        }
    }

    pub(super) fn send_msix(&self, vector: u16) {
        if let Some(Some(event)) = self.msix.get(usize::from(vector)) {
            signal(event);
        }
    }
}

fn signal(mut event: &File) {
    // An eventfd refuses only when its count is full, and then it is signalled already.
    let _ = event.write(&1u64.to_ne_bytes());
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::vec;

    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    fn assign(interrupts: &mut Interrupts, index: u32, vector: u32) -> io::Result<File> {
        let event = File::from(eventfd(0, EventfdFlags::empty())?);
        interrupts.configure(index, ASSIGN, (vector, 1), vec![event.try_clone()?])?;
        Ok(event)
    }

    fn signals(mut event: &File) -> u64 {
        let mut count = [0; 8];
        event.read(&mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }

    #[test]
    fn intx_signals_again_at_unmask_only_while_asserted() {
        let mut pins = Interrupts::new(0);
        let event = assign(&mut pins, VFIO_PCI_INTX_IRQ_INDEX, 0).unwrap();
        [true, false, true].into_iter().for_each(|level| pins.set_intx(level));
        assert_eq!(signals(&event), 1);
        pins.configure(VFIO_PCI_INTX_IRQ_INDEX, UNMASK, (0, 1), vec![]).unwrap();
        assert_eq!(signals(&event), 1);
        pins.set_intx(false);
        pins.configure(VFIO_PCI_INTX_IRQ_INDEX, UNMASK, (0, 1), vec![]).unwrap();
        assert_eq!(signals(&event), 0);
    }

    #[test]
    fn a_vector_signals_only_while_it_is_assigned() {
        let mut pins = Interrupts::new(4);
        assert!(assign(&mut pins, VFIO_PCI_MSIX_IRQ_INDEX, 4).is_err());
        let event = assign(&mut pins, VFIO_PCI_MSIX_IRQ_INDEX, 3).unwrap();
        [2, 3, 4].into_iter().for_each(|vector| pins.send_msix(vector));
        assert_eq!(signals(&event), 1);
        pins.configure(VFIO_PCI_MSIX_IRQ_INDEX, ASSIGN, (3, 1), vec![]).unwrap();
        pins.send_msix(3);
        assert_eq!(signals(&event), 0);
    }

    #[test]
    fn a_full_eventfd_does_not_block_the_card() {
        let mut pins = Interrupts::new(1);
        let mut event = assign(&mut pins, VFIO_PCI_MSIX_IRQ_INDEX, 0).unwrap();
        event.write_all(&(u64::MAX - 1).to_ne_bytes()).unwrap();
        pins.send_msix(0);
        assert_eq!(signals(&event), u64::MAX - 1);
    }
}
