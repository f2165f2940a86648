//! VNICs and filters, which decide where a received frame goes.

use alloc::vec;
use alloc::vec::Vec;

use super::Ethernet;
use crate::families::bnxt_re::layout::{AllocateFilter, ConfigureVnic, FreeFilter, SetReceiveMask};
use crate::families::bnxt_re::setup::Resource;
use crate::families::bnxt_re::{Chip, Outcome, limits};
use crate::function::{require, violation};
use crate::wire::is_group_mac;

type Mac = [u8; 6];

pub(super) struct Vnic {
    takes_roce: bool,
    target: Option<Target>,
    mask: SetReceiveMask,
    groups: Vec<Mac>,
}

/// Where a VNIC puts its frames, and how.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) buffers: u32,
    pub(super) completions: u32,
    pub(super) max_frame: usize,
    pub(super) strips_vlan: bool,
}

impl Vnic {
    fn wants(&self, destination: Mac) -> bool {
        let mask = |field| self.mask.get(field);
        mask(SetReceiveMask::PROMISCUOUS)
            || match destination {
                [0xff, 0xff, 0xff, 0xff, 0xff, 0xff] => mask(SetReceiveMask::BROADCAST),
                group if is_group_mac(group) => {
                    mask(SetReceiveMask::ALL_MULTICAST) || self.groups.contains(&group)
                }
                _ => false,
            }
    }
}

pub(super) struct Filter {
    mac: Mac,
    mask: Mac,
    vnic: u32,
}

impl Ethernet {
    /// The VNIC to which a filter sends frames for `destination`.
    fn filtered(&mut self, destination: Mac) -> Option<&mut Vnic> {
        let matches = |Filter { mac, mask, .. }: &&Filter| {
            (0..mac.len()).all(|byte| (mac[byte] ^ destination[byte]) & mask[byte] == 0)
        };
        let vnic = self.filters.values().find(matches)?.vnic;
        self.vnics.get(vnic)
    }

    pub(super) fn target(&mut self, destination: Mac) -> Option<Target> {
        let filtered = self.filtered(destination).and_then(|vnic| vnic.target);
        let mut others = self.vnics.values().filter(|vnic| vnic.wants(destination));
        filtered.or_else(|| others.find_map(|vnic| vnic.target))
    }
}

impl Chip {
    /// Whether RoCE packets for `destination` get past the filters. Linux takes those away while
    /// its interface is down, so only a driver that never had any is blamed.
    pub(in crate::families::bnxt_re) fn takes_roce(&mut self, destination: Mac) -> bool {
        let ethernet = &mut self.state.ethernet;
        let taken = ethernet.filtered(destination).is_some_and(|vnic| vnic.takes_roce);
        if !taken && !ethernet.knows_roce {
            violation!(self.function, CommandOrder, "no filter leads to a VNIC that takes RoCE");
        }
        ethernet.knows_roce = true;
        taken
    }

    pub(in crate::families::bnxt_re) fn allocate_vnic(&mut self) -> Outcome<u32> {
        self.check_reserved(&Resource::VNICS, self.state.ethernet.vnics.len())?;
        let (mask, groups) = (SetReceiveMask::ZERO, Vec::new());
        Ok(self.state.ethernet.vnics.insert(Vnic {
            takes_roce: false,
            target: None,
            mask,
            groups,
        })?)
    }

    pub(in crate::families::bnxt_re) fn configure_vnic(
        &mut self,
        request: ConfigureVnic,
    ) -> Outcome {
        use ConfigureVnic as C;
        let (function, ethernet) = (&mut self.function, &mut self.state.ethernet);
        let target = Target {
            buffers: request.get(C::RECEIVE_RING).into(),
            completions: request.get(C::COMPLETION_RING).into(),
            max_frame: request.get(C::MAX_FRAME).into(),
            strips_vlan: request.get(C::STRIP_VLAN),
        };
        let takes_others = !request.get(C::ROCE_ONLY);
        if takes_others {
            let has_rings = request.get(C::HAS_RECEIVE_RING) && request.get(C::HAS_COMPLETION_RING);
            require!(function, has_rings, BadParameter, "a VNIC for Ethernet has no rings");
            ethernet.buffers.named(function, target.buffers)?;
            ethernet.completions.named(function, target.completions)?;
        }
        let (length, most) = (target.max_frame, limits::MAX_FRAME.into());
        require!(function, length <= most, BadParameter, "frames of {length} bytes, past {most}");
        let vnic = ethernet.vnics.named(function, request.get(C::VNIC).into())?;
        vnic.target = takes_others.then_some(target);
        vnic.takes_roce = !takes_others || request.get(C::ROCE_DUAL);
        Ok(())
    }

    pub(in crate::families::bnxt_re) fn free_vnic(&mut self, id: u32) -> Outcome {
        let (function, ethernet) = (&mut self.function, &mut self.state.ethernet);
        let used = ethernet.filters.values().any(|filter| filter.vnic == id);
        require!(function, !used, ObjectInUse, "VNIC {id} still has a filter");
        ethernet.knows_roce |= ethernet.vnics.remove(function, id)?.takes_roce;
        Ok(())
    }

    pub(in crate::families::bnxt_re) fn set_receive_mask(
        &mut self,
        request: SetReceiveMask,
    ) -> Outcome {
        use SetReceiveMask as S;
        let function = &mut self.function;
        let vnic = self.state.ethernet.vnics.named(function, request.get(S::VNIC))?;
        let count = if request.get(S::LISTED_MULTICAST) { request.get(S::LIST_LENGTH) } else { 0 };
        let most = limits::MULTICAST_FILTERS;
        require!(function, count <= most, BadParameter, "{count} groups, past {most}");
        let mut groups = vec![Mac::default(); count as usize];
        if count > 0 {
            function.read(request.get(S::LIST_ADDRESS), groups.as_flattened_mut())?;
        }
        (vnic.mask, vnic.groups) = (request, groups);
        Ok(())
    }

    pub(in crate::families::bnxt_re) fn allocate_filter(
        &mut self,
        request: AllocateFilter,
    ) -> Outcome<u32> {
        use AllocateFilter as A;
        let (function, ethernet) = (&mut self.function, &mut self.state.ethernet);
        let whole = [A::RECEIVE, A::HAS_MAC, A::HAS_VNIC].into_iter().all(|it| request.get(it));
        require!(function, whole, BadParameter, "a filter needs a direction, a MAC and a VNIC");
        let vnic = request.get(A::VNIC).into();
        ethernet.vnics.named(function, vnic)?;
        let mask = if request.get(A::HAS_MASK) { request.get(A::MASK) } else { [0xff; 6] };
        Ok(ethernet.filters.insert(Filter { mac: request.get(A::MAC), mask, vnic })?)
    }

    pub(in crate::families::bnxt_re) fn free_filter(&mut self, request: FreeFilter) -> Outcome {
        let id = request.get(FreeFilter::FILTER).try_into().unwrap_or(u32::MAX);
        Ok(self.state.ethernet.filters.remove(&mut self.function, id).map(drop)?)
    }

    pub(in crate::families::bnxt_re) fn allocate_rss_table(&mut self) -> Outcome<u32> {
        self.check_reserved(&Resource::RSS_TABLES, self.state.ethernet.rss_tables.len())?;
        Ok(self.state.ethernet.rss_tables.insert(())?)
    }

    pub(in crate::families::bnxt_re) fn free_rss_table(&mut self, id: u32) -> Outcome {
        Ok(self.state.ethernet.rss_tables.remove(&mut self.function, id)?)
    }
}
