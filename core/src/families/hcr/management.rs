//! `MAD_IFC`, the command that reaches the firmware's management agents.

use super::commands::Commands;
use super::layout::{
    MAD_IFC_IGNORE_BKEY, MAD_IFC_IGNORE_MKEY, MAD_IFC_RECEIVE_INFO, MAD_SIZE, MadModifier,
    MadReceiveInfo, Opcode,
};
use crate::mad::{Agent, Class, Mad, Peer};
use crate::{GRH_BYTES, Result};

pub struct MadIfc<'a> {
    pub commands: &'a mut Commands,
    pub port: u8,
}

impl Agent for MadIfc<'_> {
    fn port(&self) -> u8 {
        self.port
    }

    fn serves(&self, class: Class) -> bool {
        matches!(class, Class::PERFORMANCE | Class::VENDOR_1 | Class::VENDOR_2 | Class::CONGESTION)
    }

    fn process(&mut self, mad: &mut Mad, from: Option<&Peer>) -> Result<()> {
        let mut modifier = MadModifier::ZERO.with(MadModifier::PORT, self.port);
        let mut variant = MAD_IFC_IGNORE_MKEY | MAD_IFC_IGNORE_BKEY;
        self.commands.stage(&mad.0);
        if let Some(peer) = from {
            let mut info = MadReceiveInfo::ZERO;
            info.set(MadReceiveInfo::QPN, peer.local_qpn);
            info.set(MadReceiveInfo::SOURCE_QPN, peer.qpn);
            info.set(MadReceiveInfo::SL, peer.service_level);
            info.set(MadReceiveInfo::PATH_BITS, peer.path_bits);
            info.set(MadReceiveInfo::PKEY_INDEX, peer.pkey_index);
            info.set(MadReceiveInfo::HAS_GRH, peer.grh.is_some());
            info.set(MadReceiveInfo::GRH, peer.grh.map_or([0; GRH_BYTES], |grh| grh.0));
            self.commands.put(MAD_SIZE, &info.0);
            modifier.set(MadModifier::SOURCE_LID, peer.lid);
            variant = MAD_IFC_RECEIVE_INFO;
        }
        let command = Opcode::MAD_IFC.on(u32::from_be_bytes(modifier.0)).variant(variant);
        self.commands.fetch(command.staged())?;
        self.commands.copy_answer(0, &mut mad.0);
        Ok(())
    }
}
