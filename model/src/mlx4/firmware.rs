//! Firmware commands: which may run when, and those about the whole card or a port.

use core::ops::Range;

use bareverbs::Mtu;

use super::profile::Profile;
use super::{Card, Stage, limits};
use crate::function::{require, violation};
use crate::mellanox::command::Call;
use crate::mellanox::icm::Table;
use crate::mellanox::layout::*;
use crate::mellanox::transition::Transition;
use crate::mellanox::{Outcome, Refusal};
use crate::subnet::{Port, PortState};

/// `MOD_STAT_CFG` has the port this far up in its input modifier.
const PORT_SHIFT: u32 = 8;

/// The stages at which a command may run.
fn stages(opcode: Opcode) -> &'static [Stage] {
    use Stage::{Booted, Open, Running};
    match opcode {
        Opcode::QUERY_FW | Opcode::NOP => &[Booted, Running, Open],
        Opcode::MAP_FA | Opcode::RUN_FW => &[Booted],
        Opcode::UNMAP_FA => &[Booted, Running],
        Opcode::SET_ICM_SIZE | Opcode::MAP_ICM_AUX | Opcode::UNMAP_ICM_AUX | Opcode::INIT_HCA => {
            &[Running]
        }
        Opcode::QUERY_DEV_CAP
        | Opcode::QUERY_PORT
        | Opcode::QUERY_ADAPTER
        | Opcode::MOD_STAT_CFG
        | Opcode::MAP_ICM
        | Opcode::UNMAP_ICM => &[Running, Open],
        _ => &[Open],
    }
}

impl Card {
    /// Runs the waiting command, if there is one.
    pub(super) fn run_command(&mut self) -> bool {
        let Some((mut call, injected)) = self.commands.start(&self.hca.chip.function) else {
            return false;
        };
        let outcome = injected.map_or_else(|| self.execute(&mut call), Err);
        if let Some(event) = self.commands.finish(&mut self.hca.chip.function, call, outcome) {
            self.hca.objects.events.post(&mut self.hca.chip, event);
        }
        true
    }

    fn execute(&mut self, call: &mut Call) -> Outcome {
        let (hca, opcode, stage) = (&mut self.hca, call.opcode, self.stage);
        let chip = &mut hca.chip;
        if stage == Stage::Failed {
            return Err(Refusal(Status::INTERNAL_ERROR));
        }
        if !self.owned {
            violation!(chip, NotOwner, "{opcode:?} without the ownership word");
        }
        if opcode.name().is_some() {
            require!(
                chip,
                stages(opcode).contains(&stage),
                CommandOrder,
                "{opcode:?} while the card is {stage:?}"
            );
        }
        if let Some(transition) = Transition::of(opcode) {
            return self.modify_qp(call, &transition);
        }
        match opcode {
            Opcode::NOP => Ok(()),
            Opcode::QUERY_FW => call.reply(&mut chip.function, limits::firmware(&self.spec)),
            Opcode::QUERY_DEV_CAP => call.reply(&mut chip.function, limits::device(&self.spec)),
            Opcode::QUERY_ADAPTER => call.reply(&mut chip.function, limits::adapter()),
            Opcode::QUERY_HCA => {
                call.reply(&mut chip.function, hca.profile.mailbox.unwrap_or(InitHca::ZERO))
            }
            Opcode::DIAG_RPRT => call.reply(&mut chip.function, hca.objects.diagnostics.report()),
            Opcode::MOD_STAT_CFG => self.static_config(call),
            Opcode::MAP_FA => self.firmware_area.map(&mut chip.function, call),
            Opcode::RUN_FW => self.run_firmware(),
            Opcode::UNMAP_FA => self.stop_firmware(),
            Opcode::SET_ICM_SIZE => self.set_icm_size(call),
            Opcode::MAP_ICM_AUX => {
                require!(chip, chip.icm.size != 0, CommandOrder, "MAP_ICM_AUX before SET_ICM_SIZE");
                chip.icm.auxiliary.map(&mut chip.function, call)
            }
            Opcode::UNMAP_ICM_AUX => {
                require!(
                    chip,
                    chip.icm.is_empty(),
                    CommandOrder,
                    "UNMAP_ICM_AUX while ICM is mapped"
                );
                chip.icm.auxiliary.unmap(&mut chip.function)
            }
            Opcode::MAP_ICM => chip.map_icm(call),
            Opcode::UNMAP_ICM => {
                let range = chip.unmap_range(call)?;
                self.check_unused(&range)?;
                self.hca.chip.unmap_icm(range)
            }
            Opcode::INIT_HCA => {
                let init = call.load(&mut chip.function)?;
                hca.profile = Profile::new(chip, init, &self.spec)?;
                self.stage = Stage::Open;
                Ok(())
            }
            Opcode::CLOSE_HCA => {
                self.close(Stage::Running);
                Ok(())
            }
            Opcode::QUERY_PORT => {
                let link_up = self.named_port(call.modifier)?.state() != PortState::Down;
                call.reply(&mut self.hca.chip.function, limits::port(link_up))
            }
            Opcode::INIT_PORT | Opcode::CLOSE_PORT => {
                self.named_port(call.modifier)?.set_enabled(opcode == Opcode::INIT_PORT);
                Ok(())
            }
            Opcode::SET_PORT if call.variant == 0 => self.set_port(call),
            Opcode::SET_NODE => self.set_node(call),
            Opcode::MAD_IFC => self.process_mad(call),
            Opcode::CONF_SPECIAL_QP => self.place_special_qps(call.modifier),
            Opcode::QUERY_QP => self.query_qp(call),
            Opcode::MGID_HASH => hca.profile.multicast.hash_command(chip, call),
            Opcode::READ_MCG => hca.profile.multicast.read_command(chip, call),
            Opcode::WRITE_MCG => self.write_group(call),
            Opcode::SW2HW_MPT => hca.create_key(call),
            Opcode::QUERY_MPT => hca.query_key(call),
            Opcode::HW2SW_MPT => hca.destroy_key(call),
            Opcode::SYNC_TPT => hca.adopt_edited_keys(),
            Opcode::MAP_EQ => hca.objects.events.route(chip, call),
            Opcode::SW2HW_EQ => hca.create_eq(call),
            Opcode::QUERY_EQ | Opcode::HW2SW_EQ => hca.query_or_destroy_eq(call),
            Opcode::SW2HW_CQ => hca.create_cq(call),
            Opcode::MODIFY_CQ => hca.modify_cq(call),
            Opcode::QUERY_CQ | Opcode::HW2SW_CQ => hca.query_or_destroy_cq(call),
            Opcode::SW2HW_SRQ => hca.create_srq(call),
            Opcode::ARM_SRQ => hca.arm_srq(call),
            Opcode::QUERY_SRQ | Opcode::HW2SW_SRQ => hca.query_or_destroy_srq(call),
            _ => call.unknown(&mut chip.function),
        }
    }

    fn run_firmware(&mut self) -> Outcome {
        let (have, need) = (self.firmware_area.pages(), self.spec.firmware_pages.into());
        require!(self.hca.chip, have >= need, FirmwareMemory, "RUN_FW with {have} of {need} pages");
        self.stage = Stage::Running;
        Ok(())
    }

    fn stop_firmware(&mut self) -> Outcome {
        let chip = &mut self.hca.chip;
        require!(
            chip,
            chip.icm.auxiliary.pages() == 0,
            CommandOrder,
            "UNMAP_FA before UNMAP_ICM_AUX"
        );
        chip.icm.size = 0;
        self.stage = Stage::Booted;
        self.firmware_area.unmap(&mut chip.function)
    }

    fn set_icm_size(&mut self, call: &mut Call) -> Outcome {
        let (chip, size) = (&mut self.hca.chip, call.input);
        require!(
            chip,
            chip.icm.auxiliary.pages() == 0,
            CommandOrder,
            "SET_ICM_SIZE after MAP_ICM_AUX"
        );
        require!(chip, (1..=limits::MAX_ICM).contains(&size), BadParameter, "{size} bytes of ICM");
        chip.icm.size = size;
        call.output = chip.icm.auxiliary_pages();
        Ok(())
    }

    /// Checks that no reserved or live entry lies in a range of context memory.
    fn check_unused(&mut self, range: &Range<u64>) -> Outcome {
        if self.stage != Stage::Open {
            return Ok(());
        }
        let (chip, profile, objects) = (&mut self.hca.chip, &self.hca.profile, &self.hca.objects);
        let mut check = |tables: &[Table], live: &dyn Fn(Range<u32>) -> Option<u32>| -> Outcome {
            for table in tables {
                let indices = table.indices(range);
                let reserved = indices.clone().next().filter(|&first| first < table.reserved);
                if let Some(index) = reserved.or_else(|| live(indices)) {
                    return Err(violation!(chip, IcmInUse, "{} entry {index}", table.name).into());
                }
            }
            Ok(())
        };
        check(&profile.qps, &|range| Some(*objects.qps.range(range).next()?.0))?;
        check(&profile.srqs, &|range| Some(*objects.srqs.range(range).next()?.0))?;
        check(&profile.cqs, &|range| Some(*objects.cqs.range(range).next()?.0))?;
        check(&profile.eqs, &|range| Some(*objects.events.queues.range(range).next()?.0))?;
        check(&[profile.keys], &|range| Some(*objects.keys.live.range(range).next()?.0))?;
        check(&[profile.mtts, profile.multicast.table], &|_| None)
    }

    fn named_port(&mut self, number: u32) -> Outcome<&mut Port> {
        let port = u8::try_from(number).ok().and_then(|number| self.engine.port_mut(number));
        port.ok_or_else(|| {
            violation!(self.hca.chip, BadParameter, "the card has no port {number}").into()
        })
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
        Ok(())
    }

    fn set_node(&mut self, call: &mut Call) -> Outcome {
        let mut text = [0; 64];
        text.copy_from_slice(call.read(&mut self.hca.chip.function, 64)?);
        (1..=self.spec.ports).try_for_each(|port| {
            self.named_port(port.into()).map(|port| port.set_description(text))
        })
    }

    fn process_mad(&mut self, call: &mut Call) -> Outcome {
        let relayed = call.variant & MAD_IFC_RECEIVE_INFO != 0;
        let length = MAD_SIZE + if relayed { MadReceiveInfo::SIZE } else { 0 };
        let mut mad = [0; MAD_SIZE];
        mad.copy_from_slice(&call.read(&mut self.hca.chip.function, length)?[..MAD_SIZE]);
        let modifier = MadModifier(call.modifier.to_be_bytes());
        let port = self.named_port(modifier.get(MadModifier::PORT).into())?;
        let check_m_key = call.variant & MAD_IFC_IGNORE_MKEY == 0;
        port.process_mad(&mut mad, check_m_key).map_err(|_| Refusal(Status::BAD_MAD))?;
        call.reply(&mut self.hca.chip.function, mad)
    }
}
