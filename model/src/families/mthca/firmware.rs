//! Firmware commands of mthca's own about the whole card or a port.

use bareverbs::Mtu;
use bareverbs::mthca::layout::*;

use super::qp::members;
use super::{Card, Profile, limits, variant};
use crate::families::hcr::attached::Attached;
use crate::families::hcr::card::Stage;
use crate::families::hcr::command::Call;
use crate::families::hcr::icm::Icm;
use crate::families::hcr::{Outcome, Refusal};
use crate::function::require;

impl Card {
    pub(super) fn execute(&mut self, call: &mut Call) -> Outcome {
        let (hca, tavor) = (&mut self.hca, variant(&self.spec) == Variant::Tavor);
        let (chip, stage) = (&mut hca.chip, self.stage);
        match call.opcode {
            // The commands that lend memory have the highest numbers.
            opcode if tavor && opcode >= Opcode::RUN_FW => call.unknown(&mut chip.function),
            Opcode::SYS_EN if tavor => {
                chip.icm.attached = Some(Attached::new(limits::TABLE_MEMORY.start));
                (chip.icm.size, self.stage) = (limits::TABLE_MEMORY.end, Stage::Running);
                Ok(())
            }
            Opcode::SYS_DIS if tavor => {
                (chip.icm, self.stage) = (Icm::default(), Stage::Booted);
                Ok(())
            }
            Opcode::QUERY_DDR if tavor => call.reply(&mut chip.function, limits::memory()),
            Opcode::QUERY_ADAPTER if tavor => {
                call.reply(&mut chip.function, limits::tavor_adapter())
            }
            Opcode::QUERY_FW => {
                require!(
                    chip,
                    !tavor || stage != Stage::Booted,
                    CommandOrder,
                    "QUERY_FW before SYS_EN"
                );
                call.reply(&mut chip.function, limits::firmware(&self.spec))
            }
            Opcode::ENABLE_LAM => Err(Refusal(Status::NO_ATTACHED_MEMORY)),
            Opcode::QUERY_DEV_CAP => call.reply(&mut chip.function, limits::reported(&self.spec)),
            Opcode::INIT_HCA => {
                let init = call.load(&mut chip.function)?;
                hca.profile = Profile::from_mailbox(chip, &init, &self.spec)?;
                self.stage = Stage::Open;
                Ok(())
            }
            Opcode::INIT_PORT => self.init_port(call),
            Opcode::SET_PORT => self.set_port(call),
            Opcode::CONF_SPECIAL_QP => hca.place_special_qps(call),
            Opcode::RST2INIT_QP => self.start_qp(call),
            Opcode::TO_RST_QP => self.reset_qp(call),
            Opcode::QUERY_QP => self.query_qp(call),
            Opcode::WRITE_MCG => {
                let counted = |entry: &[u8]| (members(entry).count(), 1 << limits::LOG_MAX_MEMBERS);
                hca.profile.multicast.write_command(chip, call, counted).map(drop)
            }
            Opcode::WRITE_MTT => hca.write_pages(call),
            Opcode::SW2HW_MPT => hca.create_region(call),
            Opcode::QUERY_MPT => hca.query_key(call),
            Opcode::HW2SW_MPT => hca.destroy_region(call),
            // A key's pages are looked up anew when it is created, and never change after that.
            Opcode::SYNC_TPT => Ok(()),
            Opcode::SW2HW_EQ => hca.create_eq(call),
            Opcode::QUERY_EQ | Opcode::HW2SW_EQ => hca.query_or_destroy_eq(call),
            Opcode::SW2HW_CQ => hca.create_cq(call),
            Opcode::MODIFY_CQ if call.variant == MODIFY_CQ_RESIZE => hca.resize_cq(call),
            Opcode::QUERY_CQ | Opcode::HW2SW_CQ => hca.query_or_destroy_cq(call),
            Opcode::SW2HW_SRQ => hca.create_srq(call),
            Opcode::ARM_SRQ => hca.arm_srq(call),
            Opcode::QUERY_SRQ | Opcode::HW2SW_SRQ => hca.query_or_destroy_srq(call),
            _ => self.execute_common(call),
        }
    }

    fn init_port(&mut self, call: &mut Call) -> Outcome {
        use InitPort as P;
        let chip = &mut self.hca.chip;
        let request: P = call.load(&mut chip.function)?;
        let mtu = Mtu::from_code(request.get(P::MTU)).filter(|&mtu| mtu <= limits::MAX_MTU);
        let possible = mtu.is_some()
            && request.get(P::WIDTHS) != 0
            && (1..=limits::MAX_VLS).contains(&request.get(P::VLS))
            && (1..=limits::GIDS.into()).contains(&request.get(P::GIDS))
            && (1..=limits::PKEYS).contains(&request.get(P::PKEYS));
        require!(chip, possible, BadParameter, "the card cannot offer {request:?}");
        let renames =
            [P::SET_SYSTEM_GUID, P::SET_NODE_GUID, P::SET_PORT_GUID].map(|flag| request.get(flag));
        require!(chip, !renames.contains(&true), BadParameter, "this card's GUIDs are fixed");
        let port = self.named_port(call.modifier)?;
        port.set_mtu_cap(mtu.unwrap_or(limits::MAX_MTU));
        port.set_vl_cap(request.get(P::VLS).ilog2() as u8 + 1);
        port.set_enabled(true);
        Ok(())
    }

    fn set_port(&mut self, call: &mut Call) -> Outcome {
        let chip = &mut self.hca.chip;
        let request: SetPort = call.load(&mut chip.function)?;
        require!(
            chip,
            !request.get(SetPort::SET_SYSTEM_GUID),
            BadParameter,
            "this card's GUIDs are fixed"
        );
        let port = self.named_port(call.modifier)?;
        if request.get(SetPort::RESET_QKEY_VIOLATIONS) {
            port.reset_qkey_violations();
        }
        port.set_capabilities(request.get(SetPort::CAPABILITIES));
        Ok(())
    }
}
