//! The stages of a function's bring-up, and what its driver has reserved.

use bareverbs::layout::Field;

use super::layout::{ConfigureFunction, FunctionSettings, NONE, RegisterDriver};
use super::{Card, Chip, Outcome, Refusal, limits};
use crate::Rule;
use crate::function::{require, violation};

/// Something that must be reserved before it is allocated.
pub(super) struct Resource {
    noun: &'static str,
    given: Field<ConfigureFunction, bool>,
    wanted: Field<ConfigureFunction, u16>,
    reserved: Field<FunctionSettings, u16>,
    limit: u16,
}

macro_rules! resources {
    ($($name:ident, $given:ident, $noun:literal;)*) => {
        impl Resource {
            $(pub(super) const $name: Self = Self {
                noun: $noun,
                given: ConfigureFunction::$given,
                wanted: ConfigureFunction::$name,
                reserved: FunctionSettings::$name,
                limit: limits::$name,
            };)*
            const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

resources! {
    VECTORS, HAS_VECTORS, "vectors";
    COMPLETION_RINGS, HAS_COMPLETION_RINGS, "completion rings";
    TRANSMIT_RINGS, HAS_TRANSMIT_RINGS, "transmit rings";
    RECEIVE_RINGS, HAS_RECEIVE_RINGS, "receive rings";
    VNICS, HAS_VNICS, "VNICs";
    RSS_TABLES, HAS_RSS_TABLES, "RSS tables";
    STATISTICS, HAS_STATISTICS, "statistics contexts";
}

pub(super) struct Setup {
    /// Whatever ran before this driver may have left the function in any state.
    pub(super) was_reset: bool,
    registered: bool,
    pub(super) wants_link_events: bool,
    pub(super) event_ring: Option<u32>,
    settings: FunctionSettings,
}

impl Default for Setup {
    fn default() -> Self {
        let settings = FunctionSettings::ZERO
            .with(FunctionSettings::FUNCTION, limits::FUNCTION)
            .with(FunctionSettings::MAX_MTU, limits::MAX_MTU);
        Self {
            was_reset: false,
            registered: false,
            wants_link_events: false,
            event_ring: None,
            settings,
        }
    }
}

impl Setup {
    pub(super) fn settings(&self, mac: [u8; 6]) -> FunctionSettings {
        self.settings.with(FunctionSettings::MAC, mac)
    }
}

impl Card {
    pub(super) fn reset_by_request(&mut self) {
        self.forget();
        self.chip.state.setup.was_reset = true;
    }

    /// From here on the card no longer uses its backing store.
    pub(super) fn unregister_driver(&mut self) -> Outcome {
        let state = &self.chip.state;
        let left = state.notifications.len() + state.statistics.len() + state.ethernet.len();
        self.forget();
        let function = &mut self.chip.function;
        require!(
            function,
            left == 0,
            ObjectInUse,
            "the driver left {left} Ethernet objects behind"
        );
        Ok(())
    }
}

impl Chip {
    pub(super) fn register_driver(&mut self, request: RegisterDriver) -> Outcome {
        let setup = &mut self.state.setup;
        require!(self.function, setup.was_reset, CommandOrder, "FUNC_DRV_RGTR before FUNC_RESET");
        setup.registered = true;
        if request.get(RegisterDriver::HAS_EVENTS) {
            setup.wants_link_events = request.get(RegisterDriver::WANTS_LINK_STATUS);
        }
        Ok(())
    }

    pub(super) fn configure_function(&mut self, request: ConfigureFunction) -> Outcome {
        use ConfigureFunction as C;
        let (function, state, target) =
            (&mut self.function, &mut self.state, request.get(C::FUNCTION));
        let own = [NONE, limits::FUNCTION].contains(&target);
        require!(function, own, BadParameter, "FUNC_CFG is for function {target}");
        let given = || Resource::ALL.iter().filter(|resource| request.get(resource.given));
        if given().any(|resource| request.get(resource.wanted) > resource.limit) {
            return Err(Refusal::NoResources);
        }
        if request.get(C::ONLY_TEST) != 0 || request.get(C::ONLY_TEST_VECTORS) {
            return Ok(());
        }
        if request.get(C::HAS_EVENT_RING) {
            let ring = request.get(C::EVENT_RING).into();
            state.notifications.check(function, ring)?;
            state.setup.event_ring = Some(ring);
        }
        for resource in given() {
            state.setup.settings.set(resource.reserved, request.get(resource.wanted));
        }
        Ok(())
    }

    /// Checks that the driver may have one more of something, of which it has `used`.
    pub(super) fn check_reserved(&mut self, resource: &Resource, used: usize) -> Result<(), Rule> {
        let (function, state, noun) = (&mut self.function, &self.state, resource.noun);
        require!(function, state.setup.registered, CommandOrder, "{noun} before FUNC_DRV_RGTR");
        require!(function, state.store.is_given(), BackingStore, "{noun} need a backing store");
        match state.setup.settings.get(resource.reserved) {
            reserved if used < reserved.into() => Ok(()),
            reserved => {
                Err(violation!(function, Unreserved, "only {reserved} {noun} are reserved"))
            }
        }
    }
}
