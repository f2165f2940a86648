//! What the card and its ports are.

use std::ffi::c_int;
use std::mem::offset_of;

use bareverbs::{Device, Features, GidEntry, GidKind, LinkLayer, PortInfo, PortState};

use super::Context;
use crate::abi::*;
use crate::call::{
    Fault, Result, attempt, errno, fixed, give, give_sized, given, minus_one, only, require,
};
use crate::object::Handle;

/// The longest list that the verbs take.
const MOST_SGES: u32 = 64;

fn device_of(context: Handle<Context>) -> Result<&'static Device> {
    Ok(&context.get()?.card.device)
}

/// Programs walk tables until this, so it has no words.
fn within<T: TryFrom<i64> + PartialOrd>(index: impl Into<i64>, count: T) -> Result<T> {
    T::try_from(index.into()).ok().filter(|it| *it < count).ok_or(Fault::plain(libc::EINVAL))
}

fn port_of(device: &Device, port: u32) -> Result<(u8, PortInfo)> {
    let port = within(i64::from(port) - 1, device.info().ports)? + 1;
    Ok((port, device.port(port)?))
}

fn describe(device: &Device) -> Result<ibv_device_attr> {
    let (info, limits) = (device.info(), &device.info().limits);
    let ([major, minor, patch], has) = (info.firmware_version, |it| info.features.intersects(it));
    let optional = [
        (Features::PATH_MIGRATION, IBV_DEVICE_AUTO_PATH_MIG),
        (Features::XRC, IBV_DEVICE_XRC),
        (Features::INVALIDATE, IBV_DEVICE_MEM_MGT_EXTENSIONS),
        (Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2, IBV_DEVICE_MEM_WINDOW),
        (Features::WINDOWS_TYPE_2, IBV_DEVICE_MEM_WINDOW_TYPE_2B),
    ];
    let always =
        IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN;
    let flags = optional.iter().filter(|it| has(it.0)).fold(always, |flags, it| flags | it.1);
    let int = |figure: u32| figure.min(i32::MAX as u32);
    let sges = limits.send_sges.min(limits.recv_sges).min(MOST_SGES);
    Ok(ibv_device_attr {
        fw_ver: fixed(&format!("{major}.{minor}.{patch}")),
        node_guid: info.node_guid.0.to_be(),
        sys_image_guid: info.system_guid.0.to_be(),
        max_mr_size: limits.region_bytes,
        page_size_cap: !0xfff,
        vendor_id: info.vendor_id,
        vendor_part_id: info.part_id,
        hw_ver: info.hardware_version,
        max_qp: int(limits.qps),
        max_qp_wr: int(limits.queue_depth),
        device_cap_flags: flags,
        max_sge: sges,
        max_sge_rd: sges,
        max_cq: int(limits.cqs),
        max_cqe: int(limits.cq_capacity),
        max_mr: int(limits.regions),
        max_pd: int(limits.pds),
        max_qp_rd_atom: limits.reads_in.into(),
        max_res_rd_atom: int(limits.qps.saturating_mul(limits.reads_in.into())),
        max_qp_init_rd_atom: limits.reads_out.into(),
        atomic_cap: has(Features::ATOMICS).into(),
        max_mw: if flags & IBV_DEVICE_MEM_WINDOW == 0 { 0 } else { int(limits.regions) },
        max_mcast_grp: int(limits.multicast_groups),
        max_mcast_qp_attach: int(limits.group_members),
        max_total_mcast_qp_attach: int(limits
            .multicast_groups
            .saturating_mul(limits.group_members)),
        max_ah: i32::MAX as u32,
        max_srq: int(limits.srqs),
        max_srq_wr: int(limits.srq_depth),
        max_srq_sge: limits.srq_sges.min(MOST_SGES),
        max_pkeys: device.port(1)?.pkeys,
        local_ca_ack_delay: 15,
        phys_port_cnt: info.ports,
        ..Default::default()
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(context: Handle<Context>, into: Out<'_, ibv_device_attr>) -> c_int {
    errno("ibv_query_device", || give(into, describe(device_of(context)?)?))
}

pub unsafe extern "C" fn extended_device(
    context: Handle<Context>,
    _: Opaque,
    into: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    errno("ibv_query_device_ex", || {
        let device = device_of(context)?;
        let (orig_attr, clock) = (describe(device)?, device.info().clock);
        let described = ibv_device_attr_ex {
            orig_attr,
            completion_timestamp_mask: clock.map_or(0, |it| it.last().0),
            hca_core_clock: clock.map_or(0, |it| it.khz().into()),
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            phys_port_cnt_ex: orig_attr.phys_port_cnt.into(),
            ..Default::default()
        };
        // SAFETY: the header passes the size of the program's structure.
        unsafe { give_sized(into, size, &described) }
    })
}

pub extern "C" fn clock(context: Handle<Context>, values: Option<&mut ibv_values_ex>) -> c_int {
    errno("ibv_query_rt_values_ex", || {
        let values = given(values)?;
        require(values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK == 0, "the mask has an unknown bit")?;
        if values.comp_mask != 0 {
            // As libmlx4 and libmlx5 do, all the ticks go in one field.
            (values.raw_clock.tv_sec, values.raw_clock.tv_nsec) =
                (0, device_of(context)?.read_clock()?.0 as _);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn port(
    context: Handle<Context>,
    port: u8,
    into: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    /// The least speed of a lane in Mb/s for each of InfiniBand's codes, from SDR to XDR.
    const SPEEDS: [(u32, u32); 8] = [
        (0, 1),
        (5_000, 2),
        (10_000, 4),
        (14_000, 16),
        (25_000, 32),
        (50_000, 64),
        (100_000, 128),
        (200_000, 256),
    ];
    const WIDTHS: [(u8, u8); 4] = [(2, 16), (4, 2), (8, 4), (12, 8)];
    const POLLING: u8 = 2;
    const LINK_UP: u8 = 5;
    errno("ibv_query_port", || {
        let (_, info) = port_of(device_of(context)?, port.into())?;
        let speed = SPEEDS.iter().rfind(|it| it.0 <= info.lane_mbps).map_or(1, |it| it.1);
        let is_ethernet = info.link_layer == LinkLayer::Ethernet;
        let described = ibv_port_attr {
            state: match info.state {
                PortState::Init => IBV_PORT_INIT,
                PortState::Armed => IBV_PORT_ARMED,
                PortState::Active => IBV_PORT_ACTIVE,
                _ => IBV_PORT_DOWN,
            },
            max_mtu: info.max_mtu.code().into(),
            active_mtu: info.active_mtu.code().into(),
            gid_tbl_len: info.gids.into(),
            port_cap_flags: info.capabilities,
            max_msg_sz: info.max_message_bytes,
            pkey_tbl_len: info.pkeys,
            lid: info.lid.0,
            sm_lid: info.sm_lid.0,
            lmc: info.lmc,
            max_vl_num: 1,
            sm_sl: info.sm_service_level,
            active_width: WIDTHS.iter().find(|it| it.0 == info.lanes).map_or(1, |it| it.1),
            active_speed: speed.min(128) as u8,
            active_speed_ex: speed,
            phys_state: if info.state == PortState::Down { POLLING } else { LINK_UP },
            link_layer: if is_ethernet {
                IBV_LINK_LAYER_ETHERNET
            } else {
                IBV_LINK_LAYER_INFINIBAND
            },
            flags: if is_ethernet || info.needs_route { IBV_QPF_GRH_REQUIRED } else { 0 },
            ..Default::default()
        };
        // SAFETY: the header passes the size of the program's structure.
        unsafe { give_sized(into, size, &described) }
    })
}

/// It is for programs that were built before the structure grew.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(
    context: Handle<Context>,
    number: u8,
    into: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: their structure has these bytes.
    unsafe { port(context, number, into, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

/// In units of 100 Mb/s.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_port_speed(
    context: Handle<Context>,
    port: u32,
    into: Out<'_, u64>,
) -> c_int {
    errno("ibv_query_port_speed", || {
        let (_, info) = port_of(device_of(context)?, port)?;
        give(into, u64::from(info.lanes) * u64::from(info.lane_mbps) / 100)
    })
}

fn gid(context: Handle<Context>, port: u32, index: impl Into<i64>) -> Result<Option<GidEntry>> {
    let device = device_of(context)?;
    let (port, info) = port_of(device, port)?;
    Ok(device.gid(port, within(index, info.gids)?)?)
}

fn entry_of(port: u32, entry: GidEntry) -> ibv_gid_entry {
    let gid_type = match entry.kind {
        GidKind::RoceV1 => IBV_GID_TYPE_ROCE_V1,
        GidKind::RoceV2 => IBV_GID_TYPE_ROCE_V2,
        _ => IBV_GID_TYPE_IB,
    };
    ibv_gid_entry {
        gid: entry.gid.into(),
        gid_index: entry.index.into(),
        port_num: port,
        gid_type,
        ndev_ifindex: 0,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: Handle<Context>,
    port: u8,
    index: c_int,
    into: Out<'_, ibv_gid>,
) -> c_int {
    minus_one("ibv_query_gid", || {
        give(into, gid(context, port.into(), index)?.map(|it| it.gid.into()).unwrap_or_default())
    })
}

/// As sysfs tells them apart: 1 for RoCE v2, and 0 for the rest. `ibv_devinfo` calls it.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: Handle<Context>,
    port: u8,
    index: u32,
    into: Out<'_, u32>,
) -> c_int {
    minus_one("ibv_query_gid_type", || {
        give(
            into,
            gid(context, port.into(), index)?.is_some_and(|it| it.kind == GidKind::RoceV2).into(),
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: Handle<Context>,
    port: u32,
    index: u32,
    into: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    errno("ibv_query_gid_ex", || {
        only(flags, 0)?;
        let entry = gid(context, port, index)?.ok_or(Fault::plain(libc::ENODATA))?;
        // SAFETY: the header passes the size of the program's structure.
        unsafe { give_sized(into, size, &entry_of(port, entry)) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: Handle<Context>,
    into: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let fill = || {
        let (device, mut count) = (device_of(context)?, 0);
        only(flags, 0)?;
        for port in 1..=device.info().ports {
            for entry in device.gids(port)? {
                require(count < room, "the table has more entries than there is room for")?;
                // SAFETY: the program has `room` entries of that size.
                unsafe {
                    give_sized(into.byte_add(count * size), size, &entry_of(port.into(), entry?))
                }?;
                count += 1;
            }
        }
        Ok(count as isize)
    };
    attempt("ibv_query_gid_table", fill).unwrap_or_else(|errno| -errno as isize)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    context: Handle<Context>,
    port: u8,
    index: c_int,
    into: Out<'_, u16>,
) -> c_int {
    minus_one("ibv_query_pkey", || {
        let device = device_of(context)?;
        give(
            into,
            device.pkey(port, within(index, port_of(device, port.into())?.1.pkeys)?)?.to_be(),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(context: Handle<Context>, port: u8, pkey: u16) -> c_int {
    let find = || {
        let device = device_of(context)?;
        let mut indices = 0..port_of(device, port.into())?.1.pkeys;
        indices
            .find(|&it| device.pkey(port, it) == Ok(u16::from_be(pkey)))
            .ok_or(Fault::plain(libc::ENOENT))
    };
    attempt("ibv_get_pkey_index", find).map_or(-1, c_int::from)
}
