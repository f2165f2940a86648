//! Firmware commands of mlx4's own about the whole card or a port.

use bareverbs::Mtu;

use super::{Card, Profile, limits};
use crate::families::hcr::card::Stage;
use crate::families::hcr::command::Call;
use crate::families::hcr::keys::Key;
use crate::families::hcr::layout::*;
use crate::families::hcr::{Outcome, Refusal};
use crate::function::{require, violation};
use crate::subnet::PortState;

/// `MOD_STAT_CFG` has the port this far up in its input modifier.
const PORT_SHIFT: u32 = 8;

bareverbs::layouts! {
    /// What `QUERY_FUNC` returns.
    struct QueryFunction[0x100, Big] {
        RESERVED_EQS: u16 = half(0x04);
        EQS: u16 = half(0x06);
        RESERVED_UARS: u8 = byte(0x0b)[3:0];
    }
}

impl Card {
    pub(super) fn execute(&mut self, call: &mut Call) -> Outcome {
        let opcode = call.opcode;
        if !self.own.owned {
            violation!(self.hca.chip, NotOwner, "{opcode:?} without the ownership word");
        }
        if limits::has_ethernet(&self.spec)
            && let Some(outcome) = self.ethernet_command(call)
        {
            return outcome;
        }
        let hca = &mut self.hca;
        let chip = &mut hca.chip;
        match opcode {
            Opcode::QUERY_FW => call.reply(&mut chip.function, limits::firmware(&self.spec)),
            Opcode::QUERY_DEV_CAP => call.reply(&mut chip.function, limits::reported(&self.spec)),
            Opcode::QUERY_HCA => {
                let init = hca.profile.own.mailbox.unwrap_or(InitHca::ZERO);
                call.reply(&mut chip.function, init.with(InitHca::CLOCK_MHZ, limits::CLOCK_MHZ))
            }
            Opcode::DIAG_RPRT => {
                call.reply(&mut chip.function, hca.objects.own.diagnostics.report())
            }
            Opcode::MOD_STAT_CFG => self.static_config(call),
            Opcode::INIT_HCA => {
                let init = call.load(&mut chip.function)?;
                hca.profile = Profile::new(chip, init, &self.spec)?;
                self.stage = Stage::Open;
                Ok(())
            }
            Opcode::QUERY_PORT => {
                let port = self.named_port(call.modifier)?;
                let (guid, link_up) = (port.guid(), port.state() != PortState::Down);
                call.reply(&mut self.hca.chip.function, limits::port(&self.spec, guid, link_up))
            }
            Opcode::QUERY_FUNC => {
                let caps = limits::device(&self.spec);
                let queues = limits::event_queues(&caps);
                let function = QueryFunction::ZERO
                    .with(QueryFunction::RESERVED_EQS, queues.start as u16)
                    .with(QueryFunction::EQS, queues.end as u16)
                    .with(QueryFunction::RESERVED_UARS, caps.get(QueryDevice::RESERVED_UARS));
                call.reply(&mut chip.function, function)
            }
            Opcode::SET_PORT if call.variant == 0 => self.set_port(call),
            Opcode::SET_NODE => self.set_node(call),
            Opcode::CONF_SPECIAL_QP => self.place_special_qps(call.modifier),
            Opcode::QUERY_QP => self.query_qp(call),
            Opcode::WRITE_MCG => self.write_group(call),
            Opcode::SW2HW_MPT => {
                let index = call.modifier;
                hca.create_key(call, |chip, profile, entry| Key::new(chip, profile, index, entry))
            }
            Opcode::QUERY_MPT => hca.query_key(call),
            Opcode::HW2SW_MPT => hca.destroy_key(call),
            Opcode::SYNC_TPT => hca.adopt_edited_keys(),
            Opcode::SW2HW_EQ => hca.create_eq(call),
            Opcode::QUERY_EQ | Opcode::HW2SW_EQ => hca.query_or_destroy_eq(call),
            Opcode::SW2HW_CQ => hca.create_cq(call),
            Opcode::MODIFY_CQ => hca.modify_cq(call),
            Opcode::QUERY_CQ | Opcode::HW2SW_CQ => hca.query_or_destroy_cq(call),
            Opcode::SW2HW_SRQ => hca.create_srq(call),
            Opcode::ARM_SRQ => hca.arm_srq(call),
            Opcode::QUERY_SRQ | Opcode::HW2SW_SRQ => hca.query_or_destroy_srq(call),
            Opcode::RST2INIT_QP => self.start_qp(call),
            Opcode::TO_RST_QP if call.variant & RESET_WITHOUT_MAILBOX == 0 => {
                call.unknown(&mut chip.function)
            }
            _ => self.execute_common(call),
        }
    }

    fn static_config(&mut self, call: &mut Call) -> Outcome {
        match call.variant {
            0 => {
                let config: StaticConfig = call.load(&mut self.hca.chip.function)?;
                let log = config.get(StaticConfig::LOG_PAGE_SIZE);
                let kept = log == 0 || !config.get(StaticConfig::SET_PAGE_SIZE);
                require!(
                    self.hca.chip,
                    kept,
                    BadParameter,
                    "the smallest page cannot be 2^{log} x 4 KiB"
                );
                Ok(())
            }
            READ_PORT_GUID => {
                let guid = self.named_port(call.modifier >> PORT_SHIFT)?.guid().0;
                let reply = PortGuid::ZERO.with(PortGuid::HIGH, (guid >> 32) as u32);
                call.reply(&mut self.hca.chip.function, reply.with(PortGuid::LOW, guid as u32))
            }
            _ => call.unknown(&mut self.hca.chip.function),
        }
    }

    fn set_port(&mut self, call: &mut Call) -> Outcome {
        let chip = &mut self.hca.chip;
        let request: SetPort = call.load(&mut chip.function)?;
        let mtu = request.get(SetPort::SET_MTU).then(|| Mtu::from_code(request.get(SetPort::MTU)));
        let lanes = request.get(SetPort::SET_VLS).then(|| request.get(SetPort::VLS));
        require!(chip, mtu != Some(None), BadParameter, "SET_PORT names no MTU");
        require!(chip, lanes != Some(0), BadParameter, "SET_PORT asks for no data lane");
        // Drivers find the limit by asking for fewer until the card agrees.
        if lanes > Some(limits::MAX_VLS) {
            return Err(Refusal(Status::BAD_SIZE));
        }
        let port = self.named_port(call.modifier)?;
        if let Some(mtu) = mtu.flatten() {
            port.set_mtu_cap(mtu);
        }
        if let Some(lanes) = lanes {
            port.set_vl_cap(lanes.ilog2() as u8 + 1);
        }
        if request.get(SetPort::RESET_QKEY_VIOLATIONS) {
            port.reset_qkey_violations();
        }
        port.set_capabilities(request.get(SetPort::CAPABILITIES));
        self.hca.objects.own.ethernet.choose_infiniband(call.modifier as u8);
        Ok(())
    }

    fn set_node(&mut self, call: &mut Call) -> Outcome {
        let mut text = [0; 64];
        text.copy_from_slice(call.read(&mut self.hca.chip.function, 64)?);
        (1..=self.spec.ports).try_for_each(|port| {
            self.named_port(port.into()).map(|port| port.set_description(text))
        })
    }
}
