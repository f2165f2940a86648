//! A card's management agents: what its firmware answers when the host relays a datagram.

use super::mad::{
    Attribute, Class, Data, Mad, Method, NodeInfo, PortInfo, Refusal, Request, VERSION,
};
use super::settings::serve_table;
use super::{Port, PortEvent};

const CHANNEL_ADAPTER: u8 = 1;
const GUIDS_PER_BLOCK: usize = 8;

/// A datagram that gets no response: not a request, of a class with no agent, or with a bad M_Key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BadMad;

impl Port {
    /// Turns a request into its response.
    pub(crate) fn process_mad(
        &mut self,
        bytes: &mut [u8; 256],
        check_m_key: bool,
    ) -> Result<(), BadMad> {
        let mut mad = Mad(*bytes);
        if mad.is_subnet_class() && mad.get(Mad::METHOD) == Method::TRAP_REPRESS {
            return Ok(());
        }
        if !mad.is_request() {
            return Err(BadMad);
        }
        if mad.get(Mad::CLASS) == Class::PERFORMANCE {
            mad.answer(|mad| self.counters().serve(mad));
        } else if mad.is_subnet_class() && (!check_m_key || self.settings.admits(&mad)) {
            let hide_key = check_m_key && self.settings.hides_key_from(&mad);
            mad.answer(|mad| {
                self.serve(&mad.request(), hide_key).map(|data| mad.set(Mad::DATA, data))
            });
        } else {
            return Err(BadMad);
        }
        *bytes = mad.0;
        Ok(())
    }

    fn serve(&mut self, request: &Request, hide_key: bool) -> Result<Data, Refusal> {
        match request.attribute {
            Attribute::NODE_DESCRIPTION => request.read_only(self.description),
            Attribute::NODE_INFO => request.read_only(self.node_info().0),
            Attribute::GUID_INFO => self.serve_guids(request),
            Attribute::PORT_INFO => self.serve_port_info(request, hide_key),
            Attribute::PKEY_TABLE if request.value.is_some() => {
                let before = self.settings.serve(
                    &Request { value: None, ..*request },
                    self.number,
                    hide_key,
                )?;
                let after = self.settings.serve(request, self.number, hide_key)?;
                if before != after {
                    self.raise(PortEvent::PkeysChanged);
                }
                Ok(after)
            }
            _ => self.settings.serve(request, self.number, hide_key),
        }
    }

    fn node_info(&self) -> NodeInfo {
        let identity = &self.identity;
        NodeInfo::ZERO
            .with(NodeInfo::BASE_VERSION, VERSION)
            .with(NodeInfo::CLASS_VERSION, VERSION)
            .with(NodeInfo::NODE_TYPE, CHANNEL_ADAPTER)
            .with(NodeInfo::PORTS, identity.ports)
            .with(NodeInfo::SYSTEM_GUID, identity.node_guid)
            .with(NodeInfo::NODE_GUID, identity.node_guid)
            .with(NodeInfo::PORT_GUID, self.guid())
            .with(NodeInfo::PARTITION_CAP, identity.pkeys)
            .with(NodeInfo::DEVICE_ID, identity.device_id)
            .with(NodeInfo::REVISION, identity.revision)
            .with(NodeInfo::LOCAL_PORT, self.number)
            .with(NodeInfo::VENDOR_ID, identity.vendor_id)
    }

    fn serve_guids(&mut self, request: &Request) -> Result<Data, Refusal> {
        let mut request = *request;
        if let (Some(value), 0) = (&mut request.value, request.modifier) {
            // The first GUID is the maker's, and read-only.
            value[..size_of::<u64>()].copy_from_slice(&self.guid().0.to_be_bytes());
        }
        let block = self.guids.chunks_mut(GUIDS_PER_BLOCK).nth(request.modifier as usize);
        let data = serve_table(
            block.ok_or(Refusal::INVALID_VALUE)?,
            &request,
            u64::from_be_bytes,
            u64::to_be_bytes,
        );
        if request.value.is_some() {
            self.raise(PortEvent::GuidsChanged);
        }
        Ok(data)
    }

    fn serve_port_info(&mut self, request: &Request, hide_key: bool) -> Result<Data, Refusal> {
        if ![0, self.number].contains(&request.port()) {
            return Err(Refusal::INVALID_VALUE);
        }
        let lid = self.lid();
        let data = self.settings.serve(request, self.number, hide_key)?;
        self.note_state();
        if self.lid() != lid {
            self.raise(PortEvent::LidChanged);
        }
        if PortInfo(data).get(PortInfo::REREGISTER) {
            self.raise(PortEvent::Reregister);
        }
        Ok(data)
    }
}
