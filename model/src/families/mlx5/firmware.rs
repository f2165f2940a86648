//! Firmware commands: which may run when, and those that start and stop the function.

use super::command::Call;
use super::layout::*;
use super::{Card, Chip, Objects, Outcome, Refusal, Stage, limits};
use crate::function::table::Table;
use crate::function::{Function, require, violation};

/// The version of the commands in which an SRQ is an RMP. The card has no other.
const ISSI: u32 = 1;

/// The stages at which a command may run.
fn stages(opcode: Opcode) -> &'static [Stage] {
    use Stage::{Booted, Enabled, Open};
    match opcode {
        Opcode::ENABLE_HCA => &[Booted],
        Opcode::SET_ISSI | Opcode::SET_HCA_CAP | Opcode::INIT_HCA | Opcode::DISABLE_HCA => {
            &[Enabled]
        }
        Opcode::NOP
        | Opcode::QUERY_ISSI
        | Opcode::QUERY_HCA_CAP
        | Opcode::QUERY_ADAPTER
        | Opcode::QUERY_PAGES
        | Opcode::MANAGE_PAGES
        | Opcode::ACCESS_REG => &[Enabled, Open],
        _ => &[Open],
    }
}

/// Creates or destroys an object that is nothing but its number.
pub(super) fn bare(
    function: &mut Function,
    table: &mut Table<()>,
    call: &mut Call,
    creates: bool,
) -> Outcome {
    if creates { call.created(table.insert(())?) } else { Ok(table.remove(function, call.number)?) }
}

impl Card {
    pub(super) fn dispatch(&mut self, call: &mut Call) -> Outcome {
        use Opcode as O;
        let (chip, opcode, stage) = (&mut self.chip, call.opcode, self.stage);
        let timely = opcode.name().is_none() || stages(opcode).contains(&stage);
        require!(chip.function, timely, CommandOrder, "{opcode:?} while the card is {stage:?}");
        let Chip { function, objects, .. } = chip;
        match opcode {
            O::ALLOC_UAR | O::DEALLOC_UAR => {
                bare(function, &mut objects.uars, call, opcode == O::ALLOC_UAR)
            }
            O::ALLOC_PD | O::DEALLOC_PD => {
                bare(function, &mut objects.pds, call, opcode == O::ALLOC_PD)
            }
            O::ALLOC_XRCD | O::DEALLOC_XRCD => {
                bare(function, &mut objects.xrc_domains, call, opcode == O::ALLOC_XRCD)
            }
            O::ALLOC_Q_COUNTER | O::DEALLOC_Q_COUNTER => {
                bare(function, &mut objects.counter_sets, call, opcode == O::ALLOC_Q_COUNTER)
            }
            O::NOP | O::QUERY_Q_COUNTER | O::QUERY_VPORT_COUNTER => Ok(()),
            O::ENABLE_HCA | O::INIT_HCA | O::TEARDOWN_HCA | O::DISABLE_HCA => {
                self.change_stage(opcode)
            }
            O::QUERY_ISSI => {
                let reply = IssiReply::ZERO.with(IssiReply::CURRENT, chip.choices.issi as u16);
                call.reply(reply.with(IssiReply::SUPPORTED, 1 << ISSI))
            }
            O::SET_ISSI => {
                require!(
                    function,
                    call.number == ISSI,
                    BadParameter,
                    "the card has no ISSI {}",
                    call.number
                );
                chip.choices.issi = ISSI;
                Ok(())
            }
            O::QUERY_ADAPTER => call.reply(limits::adapter()),
            O::QUERY_HCA_CAP => chip.query_caps(call),
            O::SET_HCA_CAP => chip.set_caps(call),
            O::QUERY_PAGES => chip.query_pages(call),
            O::MANAGE_PAGES => self.manage_pages(call),
            O::CREATE_MKEY => chip.create_key(call),
            O::QUERY_MKEY => chip.query_key(call),
            O::DESTROY_MKEY => chip.destroy_key(call),
            O::CREATE_EQ => chip.create_eq(call),
            O::QUERY_EQ => chip.query_eq(call),
            O::DESTROY_EQ => chip.destroy_eq(call),
            O::CREATE_CQ => chip.create_cq(call),
            O::QUERY_CQ => chip.query_cq(call),
            O::MODIFY_CQ => chip.modify_cq(call),
            O::DESTROY_CQ => chip.destroy_cq(call),
            O::CREATE_RMP | O::CREATE_XRC_SRQ => chip.create_srq(call),
            O::QUERY_RMP | O::QUERY_XRC_SRQ => chip.query_srq(call),
            O::MODIFY_RMP | O::ARM_XRC_SRQ => chip.arm_srq(call),
            O::DESTROY_RMP | O::DESTROY_XRC_SRQ => chip.destroy_srq(call),
            O::CREATE_QP => self.create_qp(call),
            O::QUERY_QP => self.query_qp(call),
            O::DESTROY_QP => self.destroy_qp(call),
            O::ATTACH_TO_MCG | O::DETACH_FROM_MCG => self.change_group(call),
            _ => {
                let outcome = self.modify_qp(call).or_else(|| self.port_command(call));
                let outcome = outcome.or_else(|| self.chip.ethernet_command(call));
                outcome.unwrap_or_else(|| call.unknown(&mut self.chip.function))
            }
        }
    }

    fn change_stage(&mut self, opcode: Opcode) -> Outcome {
        let chip = &mut self.chip;
        match opcode {
            Opcode::INIT_HCA => {
                let (have, need) = (chip.pages.count(), chip.spec.firmware_pages.into());
                require!(
                    chip.function,
                    chip.choices.issi == ISSI,
                    CommandOrder,
                    "INIT_HCA before SET_ISSI"
                );
                require!(
                    chip.function,
                    have >= need,
                    FirmwareMemory,
                    "INIT_HCA with {have} of {need} pages"
                );
                chip.objects = Objects::new(chip.caps().get(Capabilities::LOG_MAX_QPS));
                let (mac, is_infiniband) = (chip.mac(), !chip.is_ethernet);
                self.only_port().set_mac(mac);
                self.only_port().set_enabled(is_infiniband);
                self.stage = Stage::Open;
            }
            Opcode::TEARDOWN_HCA => {
                let Objects { qps, cqs, srqs, keys, .. } = &chip.objects;
                let left = [qps.len(), cqs.len(), srqs.len(), keys.table.len()];
                if left != [0; _] {
                    violation!(
                        chip.function,
                        ObjectInUse,
                        "TEARDOWN_HCA left {left:?} QPs, CQs, SRQs and keys"
                    );
                }
                self.close(Stage::Enabled);
            }
            Opcode::DISABLE_HCA => {
                let kept = chip.pages.count();
                require!(
                    chip.function,
                    kept == 0,
                    FirmwareMemory,
                    "DISABLE_HCA left the firmware {kept} pages"
                );
                (chip.choices, self.stage) = (Default::default(), Stage::Booted);
            }
            _ => self.stage = Stage::Enabled,
        }
        Ok(())
    }
}

impl Chip {
    fn query_caps(&mut self, call: &mut Call) -> Outcome {
        match (CapabilityPage(call.modifier / 2), self.is_ethernet) {
            (CapabilityPage::GENERAL, _) if call.modifier.is_multiple_of(2) => {
                call.reply_at(HEAD_BYTES, self.most_caps())
            }
            (CapabilityPage::GENERAL, _) => call.reply_at(HEAD_BYTES, self.caps()),
            // No operation can wait for a page. That is enough for a dma-buf whose pages never move.
            (CapabilityPage::PAGING, _) => Ok(()),
            (CapabilityPage::ATOMIC, _) => call.reply_at(HEAD_BYTES, self.atomic_caps()),
            (CapabilityPage::ETHERNET, true) => call.reply_at(HEAD_BYTES, limits::ethernet_caps()),
            (CapabilityPage::ROCE, true) => call.reply_at(HEAD_BYTES, limits::roce_caps()),
            (CapabilityPage::FLOW_TABLE, true) => call.reply_at(HEAD_BYTES, limits::flow_caps()),
            _ => Err(Refusal::Status(Status::BAD_PARAMETER)),
        }
    }

    fn set_caps(&mut self, call: &mut Call) -> Outcome {
        use Capabilities as C;
        let (most, function) = (self.most_caps(), &mut self.function);
        match CapabilityPage(call.modifier / 2) {
            CapabilityPage::GENERAL => {
                let chosen: C = call.part(function, HEAD_BYTES)?;
                let log_qps = chosen.get(C::LOG_MAX_QPS);
                require!(
                    function,
                    log_qps <= most.get(C::LOG_MAX_QPS),
                    BadParameter,
                    "2^{log_qps} QPs"
                );
                let is_plain = chosen.get(C::LOG_UAR_PAGE) == 0 && chosen.get(C::LOG_PKEYS) == 0;
                require!(
                    function,
                    is_plain,
                    BadParameter,
                    "this card has UARs of 4 KiB, and 128 P_Keys"
                );
                self.choices.caps = Some(most.with(C::LOG_MAX_QPS, log_qps));
            }
            CapabilityPage::ATOMIC => {
                let chosen: AtomicCapabilities = call.part(function, HEAD_BYTES)?;
                self.choices.host_order = chosen.get(AtomicCapabilities::HOST_ORDER) == 1;
            }
            _ => return call.unknown(function),
        }
        Ok(())
    }
}
