//! A port's counters, and the performance management class that reads and clears them.

use super::mad::{
    ClassPortInfo, Mad, Method, PerformanceAttribute, PortCounters, PortCountersExtended,
    RESPONSE_TIME, Refusal, VERSION,
};
use crate::wire::Frame;

/// The traffic in one direction.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    words: u64,
    pub bytes: u64,
    pub packets: u64,
    unicast: u64,
    multicast: u64,
}

impl Traffic {
    #[inline]
    pub(crate) fn count(&mut self, frame: &Frame, multicast: bool) {
        let (bytes, packets) = (frame.bytes().len() as u64, frame.packets() as u64);
        let kind = if multicast { &mut self.multicast } else { &mut self.unicast };
        *kind = kind.wrapping_add(packets);
        self.words = self.words.wrapping_add(packets * (bytes / 4));
        self.bytes = self.bytes.wrapping_add(packets * bytes);
        self.packets = self.packets.wrapping_add(packets);
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    pub transmitted: Traffic,
    pub received: Traffic,
    pub link_downed: u64,
    pub receive_errors: u64,
    pub transmit_discards: u64,
    pub management_dropped: u64,
}

impl Counters {
    pub(crate) fn preset(&mut self, value: u64) {
        let traffic = Traffic {
            words: value,
            bytes: value,
            packets: value,
            unicast: value,
            multicast: value,
        };
        (self.transmitted, self.received) = (traffic, traffic);
    }

    /// The port whose counters `mad` asks for.
    pub(super) fn selected_port(mad: &Mad) -> u8 {
        PortCounters(mad.get(Mad::PERFORMANCE_DATA)).get(PortCounters::PORT)
    }

    pub(super) fn serve(&mut self, mad: &mut Mad) -> Result<(), Refusal> {
        let request = PortCounters(mad.get(Mad::PERFORMANCE_DATA));
        let (port, select) = (request.get(PortCounters::PORT), request.get(PortCounters::SELECT));
        let clear = if mad.get(Mad::METHOD) == Method::SET { select } else { 0 };
        let data = match mad.get(Mad::PERFORMANCE_ATTRIBUTE) {
            PerformanceAttribute::CLASS_PORT_INFO => {
                ClassPortInfo::ZERO
                    .with(ClassPortInfo::BASE_VERSION, VERSION)
                    .with(ClassPortInfo::CLASS_VERSION, VERSION)
                    .with(ClassPortInfo::EXTENDED_COUNTERS, true)
                    .with(ClassPortInfo::RESPONSE_TIME, RESPONSE_TIME)
                    .0
            }
            PerformanceAttribute::PORT_COUNTERS => {
                self.basic(clear)
                    .with(PortCounters::PORT, port)
                    .with(PortCounters::SELECT, select)
                    .0
            }
            PerformanceAttribute::PORT_COUNTERS_EXTENDED => {
                self.extended(clear)
                    .with(PortCountersExtended::PORT, port)
                    .with(PortCountersExtended::SELECT, select)
                    .0
            }
            _ => return Err(Refusal::UNSUPPORTED),
        };
        mad.set(Mad::PERFORMANCE_DATA, data);
        Ok(())
    }

    /// The narrow counters stop at their highest value.
    fn basic(&mut self, clear: u16) -> PortCounters {
        use PortCounters as C;
        let (sent, received) = (&mut self.transmitted, &mut self.received);
        C::ZERO
            .with(C::LINK_DOWNED, read(&mut self.link_downed, clear, 2).try_into().unwrap_or(!0))
            .with(
                C::RECEIVE_ERRORS,
                read(&mut self.receive_errors, clear, 3).try_into().unwrap_or(!0),
            )
            .with(
                C::TRANSMIT_DISCARDS,
                read(&mut self.transmit_discards, clear, 6).try_into().unwrap_or(!0),
            )
            .with(
                C::MANAGEMENT_DROPPED,
                read(&mut self.management_dropped, clear, 11).try_into().unwrap_or(!0),
            )
            .with(C::TRANSMITTED_WORDS, read(&mut sent.words, clear, 12).try_into().unwrap_or(!0))
            .with(C::RECEIVED_WORDS, read(&mut received.words, clear, 13).try_into().unwrap_or(!0))
            .with(
                C::TRANSMITTED_PACKETS,
                read(&mut sent.packets, clear, 14).try_into().unwrap_or(!0),
            )
            .with(
                C::RECEIVED_PACKETS,
                read(&mut received.packets, clear, 15).try_into().unwrap_or(!0),
            )
    }

    fn extended(&mut self, clear: u16) -> PortCountersExtended {
        use PortCountersExtended as C;
        let (sent, received) = (&mut self.transmitted, &mut self.received);
        C::ZERO
            .with(C::TRANSMITTED_WORDS, read(&mut sent.words, clear, 0))
            .with(C::RECEIVED_WORDS, read(&mut received.words, clear, 1))
            .with(C::TRANSMITTED_PACKETS, read(&mut sent.packets, clear, 2))
            .with(C::RECEIVED_PACKETS, read(&mut received.packets, clear, 3))
            .with(C::TRANSMITTED_UNICAST, read(&mut sent.unicast, clear, 4))
            .with(C::RECEIVED_UNICAST, read(&mut received.unicast, clear, 5))
            .with(C::TRANSMITTED_MULTICAST, read(&mut sent.multicast, clear, 6))
            .with(C::RECEIVED_MULTICAST, read(&mut received.multicast, clear, 7))
    }
}

/// A counter's value, after zeroing it if its `bit` is set in `clear`.
fn read(counter: &mut u64, clear: u16, bit: u32) -> u64 {
    if clear >> bit & 1 != 0 {
        *counter = 0;
    }
    *counter
}
