//! A fabric's packets as a capture file.

use std::borrow::Cow;
use std::boxed::Box;
use std::io::{self, BufWriter, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::vec::Vec;
use std::{fmt, vec};

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::{PcapNgWriteError, PcapNgWriter};

use crate::wire::LinkLayer;
use crate::{Captured, Fabric};

/// Times are in units of ten to the minus this.
const NANOSECONDS: u8 = 9;

/// A capture that is being written. It ends when it is dropped or [finished](Self::finish).
#[must_use = "the capture ends when this is dropped"]
pub struct Capture(Arc<Mutex<Option<io::Result<File>>>>);

struct File {
    writer: PcapNgWriter<BufWriter<Box<dyn Write + Send>>>,
    /// The link layer of each interface that the file has.
    layers: Vec<LinkLayer>,
    packets: u64,
}

impl Fabric {
    /// Writes every packet from now on to `out`, in the pcapng format that Wireshark reads.
    ///
    /// A packet appears as it was sent, before any fault, with the fabric's virtual time. Each is
    /// flushed at once, so `out` can be a pipe. It must not call back into the fabric.
    ///
    /// ```
    /// use bareverbs_model::{Fabric, Model};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("wire.pcapng");
    /// let fabric = Fabric::new();
    /// let capture = fabric.capture(std::fs::File::create(path)?)?;
    /// fabric.add(Model::BnxtRe)?.send_packet(1, &[0xff; 60])?;
    /// assert_eq!(capture.finish()?, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn capture(&self, out: impl Write + Send + 'static) -> io::Result<Capture> {
        let out: Box<dyn Write + Send> = Box::new(out);
        let mut writer = PcapNgWriter::new(BufWriter::new(out)).map_err(to_io)?;
        writer.get_mut().flush()?;
        let file = File { writer, layers: Vec::new(), packets: 0 };
        let shared = Arc::new(Mutex::new(Some(Ok(file))));
        let weak = Arc::downgrade(&shared);
        self.world().switch.add_recorder(Box::new(move |packet| {
            let Some(shared) = weak.upgrade() else { return false };
            let mut state = shared.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(Ok(file)) = &mut *state else { return false };
            file.write(packet).map_err(|error| *state = Some(Err(error))).is_ok()
        }));
        Ok(Capture(shared))
    }
}

impl Capture {
    /// Ends the capture. Returns how many packets it has, or the error that cut it short.
    pub fn finish(self) -> io::Result<u64> {
        let state = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        state.map_or(Ok(0), |file| Ok(file?.packets))
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").finish_non_exhaustive()
    }
}

impl File {
    fn write(&mut self, packet: &Captured<'_>) -> io::Result<()> {
        let data = match packet.layer {
            LinkLayer::InfiniBand => Cow::Owned(erf_record(packet)),
            _ => Cow::Borrowed(packet.bytes),
        };
        let block = EnhancedPacketBlock {
            interface_id: self.interface(packet.layer)? as u32,
            timestamp: packet.time,
            original_len: data.len() as u32,
            data,
            options: Vec::new(),
        };
        self.writer.write_pcapng_block(block).map_err(to_io)?;
        self.packets += 1;
        self.writer.get_mut().flush()
    }

    /// A layer's interface is declared with its first packet, because some readers take only one.
    fn interface(&mut self, layer: LinkLayer) -> io::Result<usize> {
        if let Some(index) = self.layers.iter().position(|&known| known == layer) {
            return Ok(index);
        }
        let linktype = match layer {
            LinkLayer::InfiniBand => DataLink::ERF,
            _ => DataLink::ETHERNET,
        };
        let resolution =
            InterfaceTsResolution::new(false, NANOSECONDS).map_err(io::Error::other)?;
        let options = vec![InterfaceDescriptionOption::IfTsResol(resolution)];
        let block = InterfaceDescriptionBlock { linktype, snaplen: 0, options };
        self.writer.write_pcapng_block(block).map_err(to_io)?;
        self.layers.push(layer);
        Ok(self.layers.len() - 1)
    }
}

/// Wireshark dissects InfiniBand only inside a record of the Extensible Record Format.
fn erf_record(packet: &Captured<'_>) -> Vec<u8> {
    const HEADER: usize = 16;
    const INFINIBAND: u8 = 21;
    const VARYING_LENGTH: u8 = 0x04;
    let bytes = &packet.bytes[..packet.bytes.len().min(usize::from(u16::MAX) - HEADER)];
    // Seconds, with 32 bits on each side of the point.
    let time = ((packet.time.as_nanos() << 32) / 1_000_000_000) as u64;
    let [record, lost, wire] =
        [HEADER + bytes.len(), 0, bytes.len()].map(|it| (it as u16).to_be_bytes());
    [&time.to_le_bytes()[..], &[INFINIBAND, VARYING_LENGTH], &record, &lost, &wire, bytes].concat()
}

fn to_io(error: PcapNgWriteError) -> io::Error {
    match error {
        PcapNgWriteError::Io(error) => error,
        error => io::Error::other(error),
    }
}
