//! Firmware commands: which may run when, and those that both families run alike.

use core::ops::Range;

use super::card::{Card, Family, Stage};
use super::command::Call;
use super::icm::Table;
use super::layout::*;
use super::limits::{MAX_ICM, adapter};
use super::{Outcome, Refusal};
use crate::Figure;
use crate::families::mellanox::states::Transition;
use crate::function::{require, violation};
use crate::subnet::Port;

/// The stages at which a command may run.
fn stages(opcode: Opcode) -> &'static [Stage] {
    use Stage::{Booted, Open, Running};
    match opcode {
        Opcode::QUERY_FW | Opcode::NOP => &[Booted, Running, Open],
        Opcode::MAP_FA | Opcode::RUN_FW | Opcode::SYS_EN | Opcode::ENABLE_LAM => &[Booted],
        Opcode::UNMAP_FA => &[Booted, Running],
        Opcode::SET_ICM_SIZE
        | Opcode::MAP_ICM_AUX
        | Opcode::UNMAP_ICM_AUX
        | Opcode::INIT_HCA
        | Opcode::SYS_DIS => &[Running],
        Opcode::QUERY_DEV_CAP
        | Opcode::QUERY_PORT
        | Opcode::SENSE_PORT
        | Opcode::QUERY_DDR
        | Opcode::QUERY_ADAPTER
        | Opcode::MOD_STAT_CFG
        | Opcode::MAP_ICM
        | Opcode::UNMAP_ICM => &[Running, Open],
        _ => &[Open],
    }
}

impl<F: Family> Card<F> {
    /// Runs the waiting command, if there is one.
    pub(crate) fn run_command(&mut self) -> bool {
        let Some((mut call, injected)) = self.commands.start(&self.hca.chip.function) else {
            return false;
        };
        let outcome = injected.map_or_else(|| self.dispatch(&mut call), Err);
        if let Some(event) = self.commands.finish(&mut self.hca.chip.function, call, outcome) {
            self.hca.objects.events.post(&mut self.hca.chip, event);
        }
        true
    }

    fn dispatch(&mut self, call: &mut Call) -> Outcome {
        let (opcode, stage) = (call.opcode, self.stage);
        if stage == Stage::Failed {
            return Err(Refusal(Status::INTERNAL_ERROR));
        }
        let timely = opcode.name().is_none() || stages(opcode).contains(&stage);
        require!(self.hca.chip, timely, CommandOrder, "{opcode:?} while the card is {stage:?}");
        F::execute(self, call)
    }

    pub(crate) fn execute_common(&mut self, call: &mut Call) -> Outcome {
        let (hca, opcode) = (&mut self.hca, call.opcode);
        let chip = &mut hca.chip;
        if let Some(transition) = Transition::of(opcode) {
            return self.modify_qp(call, &transition);
        }
        match opcode {
            Opcode::NOP => Ok(()),
            Opcode::QUERY_ADAPTER => call.reply(&mut chip.function, adapter()),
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
            Opcode::CLOSE_HCA => {
                self.close(Stage::Running);
                Ok(())
            }
            Opcode::INIT_PORT | Opcode::CLOSE_PORT => {
                self.named_port(call.modifier)?.set_enabled(opcode == Opcode::INIT_PORT);
                Ok(())
            }
            Opcode::MAD_IFC => self.process_mad(call),
            Opcode::MGID_HASH => hca.profile.multicast.hash_command(chip, call),
            Opcode::READ_MCG => hca.profile.multicast.read_command(chip, call),
            Opcode::MAP_EQ => hca.objects.events.route(chip, call),
            _ => call.unknown(&mut chip.function),
        }
    }

    fn run_firmware(&mut self) -> Outcome {
        let (have, need) = (self.firmware_area.pages(), F::firmware_pages(&self.spec).into());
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
        require!(chip, (1..=MAX_ICM).contains(&size), BadParameter, "{size} bytes of ICM");
        chip.icm.size = size;
        chip.icm.auxiliary_figure = self.spec.figure(Figure::AUXILIARY_PAGES);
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

    pub(crate) fn named_port(&mut self, number: u32) -> Outcome<&mut Port> {
        let port = u8::try_from(number).ok().and_then(|number| self.engine.port_mut(number));
        port.ok_or_else(|| {
            violation!(self.hca.chip, BadParameter, "the card has no port {number}").into()
        })
    }

    fn process_mad(&mut self, call: &mut Call) -> Outcome {
        let relayed = call.variant & MAD_IFC_RECEIVE_INFO != 0;
        let length = MAD_SIZE + if relayed { MadReceiveInfo::SIZE } else { 0 };
        let mut mad = [0; MAD_SIZE];
        mad.copy_from_slice(&call.read(&mut self.hca.chip.function, length)?[..MAD_SIZE]);
        let modifier = MadModifier(call.modifier.to_be_bytes());
        let dropped = Status(self.hca.chip.function.dropped_mad(Status::BAD_MAD.0));
        let port = self.named_port(modifier.get(MadModifier::PORT).into())?;
        let check_m_key = call.variant & MAD_IFC_IGNORE_MKEY == 0;
        port.process_mad(&mut mad, check_m_key).map_err(|_| Refusal(dropped))?;
        call.reply(&mut self.hca.chip.function, mad)
    }
}
