//! Asking the firmware what the card is and can do, and holding a profile against that.

use super::function::Function;
use super::requests::Requests;
use super::store;
use crate::backend::Private;
use crate::driver::roce::{self, RocePort};
use crate::families::bnxt_re::layout::{
    BackingStoreNeeds, Chip, FIXED_MAX_SGES, FunctionCapabilities, FunctionRequest,
    FunctionSettings, IdRequest, NONE, PortQueues, RequestHeader, RequestKind, ResetRequest,
    RetransmitTable, RoceLimits, VersionReply,
};
use crate::families::bnxt_re::queues::Dialect;
use crate::logging::step;
use crate::{DeviceInfo, Error, Family, Features, Guid, Limits, Profile, Result};

pub const OTHER_GENERATION: &str = "a NetXtreme of another generation than P5";

/// The card does not count protection domains. Linux allows this many.
const MOST_PDS: u32 = 1 << 16;
/// The most reads whose entries a queue pair's context can count.
const MOST_READS: u8 = 126;
/// The largest Ethernet MTU of firmware that does not say.
const DEFAULT_MAX_MTU: u16 = 9500;

/// What is known of a card before it is given any memory.
pub struct Survey {
    version: VersionReply,
    pub roce: RocePort,
    pub port: u16,
    pub port_queue: u8,
    pub store: Private<store::Plan>,
    /// The user's, as far as it fits the card's tables.
    pub profile: Profile,
}

impl Survey {
    #[inline(never)]
    pub fn take(requests: &mut Requests, profile: &Profile) -> Result<Self> {
        let function = requests.function;
        let version = requests.await_version()?;
        step!("asking what the card can do");
        if !matches!(
            version.get(VersionReply::CHIP),
            Chip::BCM57508 | Chip::BCM57504 | Chip::BCM57502
        ) {
            return Err(Error::UndrivableCard { what: OTHER_GENERATION });
        }
        requests.all_short =
            version.get(VersionReply::SHORT_SUPPORTED) && version.get(VersionReply::SHORT_REQUIRED);
        requests.order(RequestKind::FUNC_RESET, ResetRequest::ZERO)?;

        let own = FunctionRequest::ZERO.with(FunctionRequest::FUNCTION, NONE);
        let can: FunctionCapabilities = requests.ask(RequestKind::FUNC_QCAPS, own)?;
        if !can.get(FunctionCapabilities::ROCE_V2) {
            return Err(Error::Invalid("RoCE is switched off in this card's own settings"));
        }
        if can.get(FunctionCapabilities::BACKING_STORE_V2_REQUIRED) {
            return Err(Error::UndrivableCard {
                what: "a NetXtreme whose firmware wants the newer backing store",
            });
        }
        let settings: FunctionSettings = requests.ask(RequestKind::FUNC_QCFG, own)?;
        let queues: PortQueues = requests.ask(RequestKind::QUEUE_QPORTCFG, IdRequest::ZERO)?;
        let needs: BackingStoreNeeds =
            requests.ask(RequestKind::FUNC_BACKING_STORE_QCAPS, RequestHeader::ZERO)?;

        let most_mtu = Some(settings.get(FunctionSettings::MAX_MTU)).filter(|&mtu| mtu != 0);
        let most_mtu = most_mtu.unwrap_or(DEFAULT_MAX_MTU).min(DEFAULT_MAX_MTU);
        let (store, profile) = profile.fit(|profile| {
            Profile::within("pds", profile.pds, MOST_PDS)?;
            Profile::within("ethernet_mtu", profile.ethernet_mtu.into(), most_mtu.into())?;
            let queues = queues.get(PortQueues::COUNT);
            Ok((store::Plan::new(function.private(), &needs, queues, profile)?, *profile))
        })?;
        Ok(Self {
            version,
            roce: RocePort::new(can.get(FunctionCapabilities::MAC), &profile)?,
            port: can.get(FunctionCapabilities::PORT),
            port_queue: queues.get(PortQueues::FIRST_ID),
            store,
            profile,
        })
    }

    #[inline(never)]
    pub fn describe(
        &self,
        function: &Function,
        roce: &RoceLimits,
    ) -> Result<(DeviceInfo, Dialect)> {
        let reads_in = roce.get(RoceLimits::MAX_INCOMING_READS).min(MOST_READS);
        let profile = self.profile.fitted(&|profile| {
            Profile::within("qps", profile.qps, roce.get(RoceLimits::MAX_QPS))?;
            Profile::within("cqs", profile.cqs, roce.get(RoceLimits::MAX_CQS))?;
            Profile::within("srqs", profile.srqs, roce.get(RoceLimits::MAX_SRQS).into())?;
            Profile::within("regions", profile.regions, roce.get(RoceLimits::MAX_REGIONS))?;
            Profile::within("reads_in", profile.reads_in.into(), reads_in.into())
        })?;
        let limits = Limits {
            pds: profile.pds,
            regions: profile.regions,
            region_bytes: roce.get(RoceLimits::MAX_REGION_SIZE),
            cqs: profile.cqs,
            cq_capacity: roce.get(RoceLimits::MAX_CQ_DEPTH),
            completion_vectors: 1,
            qps: profile.qps,
            queue_depth: roce.get(RoceLimits::MAX_QP_DEPTH).saturating_sub(1).into(),
            send_sges: FIXED_MAX_SGES as u32,
            recv_sges: FIXED_MAX_SGES as u32,
            reads_out: roce.get(RoceLimits::MAX_OUTGOING_READS).min(MOST_READS),
            reads_in: profile.reads_in,
            srqs: profile.srqs,
            srq_depth: roce.get(RoceLimits::MAX_SRQ_DEPTH).saturating_sub(1),
            srq_sges: roce.get(RoceLimits::MAX_SRQ_SGES).min(FIXED_MAX_SGES as u8).into(),
            ..Limits::default()
        };
        let dialect = Dialect {
            chip: self.version.get(VersionReply::CHIP),
            has_msn_table: roce.get(RoceLimits::RETRANSMIT_TABLE) == RetransmitTable::HOST_MSN,
            is_variable: false,
            has_exact_depths: true,
            limits,
        };

        let mut info = DeviceInfo::blank(Family::BnxtRe);
        let (vendor, device) = function.config().identity().ok_or(Error::DeviceGone)?;
        let [major, minor, build, _] = self.version.get(VersionReply::FIRMWARE);
        (info.vendor_id, info.part_id) = (vendor.into(), device.into());
        info.hardware_version = self.version.get(VersionReply::CHIP_REVISION).into();
        info.firmware_version = [major, minor, build].map(u16::from);
        info.node_guid = Guid(roce::identifier(self.roce.mac));
        (info.system_guid, info.ports, info.limits) = (info.node_guid, 1, dialect.usable_limits());
        info.features = Features::DATAGRAM | Features::CQ_RESIZE | Features::INVALIDATE;
        info.features.set(Features::SHARED_RECEIVE, profile.srqs != 0);
        info.features.set(
            Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2,
            roce.get(RoceLimits::MAX_WINDOWS) != 0,
        );
        // The card runs a peer's atomic as one of PCI Express.
        info.features.set(
            Features::ATOMICS,
            !roce.get(RoceLimits::NO_ATOMICS) && function.config().request_atomics(),
        );
        Ok((info, dialect))
    }
}
