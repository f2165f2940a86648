//! The conformance checks pass every good port, and name the one mistake of each broken one.

mod port;
mod window;

use bareverbs::Device;
use bareverbs::hal::conformance::{self, Rule};
use bareverbs::hal::{MappedRegisters, Platform};
use bareverbs_model::{Fabric, Model};
use bareverbs_tests::cards;
use port::{Mistake, Port};
use window::{Slip, Window};

#[test]
fn the_ready_made_window_and_every_software_host_pass_and_can_then_be_opened() {
    // SAFETY: the check keeps that memory for as long as the window lives.
    conformance::mmio(|base, size| unsafe { MappedRegisters::new(base, size) }).unwrap();
    for row in cards::ALL {
        let card = Fabric::new().add(row.card).unwrap();
        let mut host = card.host_with(row.host).unwrap();
        assert_eq!(conformance::platform(&mut host), Ok(()), "{}", row.name);
        Device::open_with(host, &bareverbs::Profile::small()).unwrap().close().unwrap();
        assert_eq!(card.take_violations(), [], "{}", row.name);
        assert_eq!(card.resources(), Default::default(), "{}", row.name);
    }
}

#[test]
fn each_broken_window_is_caught() {
    use Slip::*;
    let check = |slip| conformance::mmio(|base, size| Window { base, size, slip });
    assert_eq!(check(None), Ok(()));
    for (slip, rule) in [
        (SizeInWords, Rule::WindowSize),
        (OffsetsInWords, Rule::ReadValue),
        (ReadsHalf, Rule::ReadValue),
        (ReadsBigEndian, Rule::ByteOrder),
        (WritesBigEndian, Rule::ByteOrder),
        (WritesEightForFour, Rule::AccessWidth),
        (WritesFourForEight, Rule::WriteValue),
        (SwapsHalves, Rule::WriteValue),
        (ReadsPastTheEnd, Rule::PastTheEnd),
        (WritesPastTheEnd, Rule::PastTheEnd),
        (PointsElsewhere, Rule::DirectPointer),
    ] {
        assert_eq!(check(Some(slip)).map_err(|it| it.rule()), Err(rule), "{slip:?}");
    }
    assert_eq!(
        check(Some(WritesEightForFour)).unwrap_err().to_string(),
        "an `Mmio` write must change no byte outside its own four or eight (expected 0x4, found 0x8)"
    );
}

#[test]
fn each_broken_platform_is_caught() {
    use Mistake::*;
    let check = |mistake| conformance::platform(&mut Port::new(Model::Mlx4, mistake));
    assert_eq!(check(None), Ok(()));
    for (mistake, rule) in [
        (SmallPages, Rule::PageSize),
        (NoDmaMemory, Rule::DmaSupply),
        (RoundsTheLayout, Rule::BlockLayout),
        (MisalignsPointers, Rule::PointerAlignment),
        (MisalignsTheBus, Rule::BusAlignment),
        (AlignsToAPageAtMost, Rule::BusAlignment),
        (IgnoresTheLimit, Rule::AddressLimit),
        (LimitsOnlyTheStart, Rule::AddressLimit),
        (OneBusAddress, Rule::BusOverlap),
        (OnePointer, Rule::Contents),
        (NeverFreesDma, Rule::Freeing),
        (MapsWholePages, Rule::MappedRange),
        (PagesKeepTheOffset, Rule::MappedPages),
        (PagesIgnoreTheIndex, Rule::MappedPages),
        (PagesCountFromOne, Rule::MappedPages),
        (PagesLoseTheHighHalf, Rule::MappedPages),
        (NoPrivateMemory, Rule::PrivateSupply),
        (MisalignsPrivateMemory, Rule::PointerAlignment),
        (NeverFreesPrivateMemory, Rule::Freeing),
        (ClockStands, Rule::ClockAdvances),
        (ClockWraps, Rule::ClockIsMonotonic),
        (NewAllocatorEachTime, Rule::SameObjects),
        (EmptySlot, Rule::CardIsPresent),
        (BigEndianConfig, Rule::ConfigByteOrder),
        (ReadOnlyConfig, Rule::ConfigWrites),
        (CountsBars, Rule::BarNumbers),
        (UnassignedBars, Rule::BarsAssigned),
        (NoBars, Rule::CardStarts),
    ] {
        assert_eq!(check(Some(mistake)).map_err(|it| it.rule()), Err(rule), "{mistake:?}");
    }
}

#[test]
fn every_card_shows_up_pointers_that_are_given_as_bus_addresses() {
    for model in [Model::Mlx4, Model::MthcaTavor, Model::MthcaArbel, Model::BnxtRe] {
        let mut port = Port::new(model, Some(Mistake::PointersAsBusAddresses));
        assert_eq!(conformance::dma(port.dma()), Ok(()), "only a card can tell");
        let defect = conformance::platform(&mut port).unwrap_err();
        assert!(defect.to_string().contains("bus address"), "{model:?}: {defect}");
    }
}
