//! The memory that a profile is said to need is enough, and not much more.

use bareverbs::MemoryNeeds;
use bareverbs::mlx4::layout::{ICM_PAGE_SIZE, MapRecord, Opcode};

use super::*;

pub fn needs(card: &Card, page_size: usize, profile: &Profile) -> MemoryNeeds {
    let needs = profile.memory(&mut Board::new(card, page_size, 1 << 20, 1 << 16)).unwrap();
    assert_clean(card, page_size);
    needs
}

#[test]
fn a_card_opens_in_regions_of_just_the_sizes_that_the_query_gives() {
    for &model in HCR_MODELS {
        for page_size in PAGE_SIZES {
            for (ports, profile) in
                [(1, Profile::small()), (2, Profile::small()), (2, Profile::new())]
            {
                let card = plug(CardSpec::new(model).ports(ports).firmware_pages(130));
                let needs = needs(&card, page_size, &profile);
                let board = Board::new(
                    &card,
                    page_size,
                    needs.firmware_bytes + needs.dma_bytes,
                    needs.private_bytes,
                );
                let memory = board.memory.clone();
                let device = Device::open_with(board, &profile).unwrap();
                device.wait_until_active(ports, PATIENCE).unwrap();
                assert!(
                    needs.private_bytes - memory.private.used() < 1024,
                    "{needs:?} {}",
                    memory.private.used()
                );
                drop((device, memory));
                assert_clean(&card, (model, page_size, ports));
            }
        }
    }
}

/// The context memory that the card has been lent since the last call.
fn lent(card: &Card) -> usize {
    let maps =
        card.take_commands().into_iter().filter(|command| command.opcode == Opcode::MAP_ICM.0);
    let records = maps.flat_map(|command| command.inbox.as_chunks().0.to_vec());
    records.map(|record| ICM_PAGE_SIZE << MapRecord(record).get(MapRecord::LOG_PAGES)).sum()
}

#[test]
fn full_tables_take_what_the_query_gives_but_for_a_few_pages_of_padding() {
    let (count, pages) = (70, 1500);
    let profile = Profile::small().qps(count).cqs(count).srqs(count).regions(count).pages(pages);
    for &model in HCR_MODELS {
        for page_size in PAGE_SIZES {
            let card = plug(model);
            let needs = needs(&card, page_size, &profile);
            let host = card.host_with(HostOptions::new().page_size(page_size)).unwrap();
            let device = Device::open_with(host, &profile).unwrap();
            let at_first = card.resources().block_bytes;
            lent(&card);

            let pd = device.create_pd().unwrap();
            let cqs: Vec<_> = (0..count).map(|_| device.create_raw_cq(1).unwrap()).collect();
            let qp = |cq| pd.create_qp(cq, cq, QpConfig::reliable().depth(1)).unwrap();
            let _qps: Vec<_> = cqs.iter().map(|cq| qp(cq)).collect();
            let _srqs: Vec<bareverbs::Srq> =
                (0..count).map(|_| pd.create_srq(1).unwrap()).collect();
            let _keys: Vec<_> =
                (1..count).map(|_| pd.expose(1, Access::empty()).unwrap()).collect();
            // Those have taken up to five pages for each count.
            let mut memory = vec![0; (pages - 5 * count - 1) as usize * page_size];
            // SAFETY: the region is dropped first, and no request names it.
            let _region =
                unsafe { pd.register(memory.as_mut_slice().into(), Access::empty()) }.unwrap();

            let spare =
                (needs.firmware_bytes + needs.dma_bytes).checked_sub(at_first + lent(&card));
            // Arbel also keeps a key for each resize, and room to pad each page list.
            let unused = if model == Model::MthcaArbel { 4 } else { 1 } * ICM_PAGE_SIZE;
            assert!(
                spare.is_some_and(|spare| spare <= 3 * page_size + unused),
                "{spare:?} of {needs:?}"
            );
        }
    }
}

#[test]
fn the_small_profile_needs_well_under_a_mebibyte_beyond_the_firmwares_own() {
    for &model in HCR_MODELS {
        let needs = needs(&plug(model), 4096, &Profile::small());
        assert!(needs.dma_bytes < 256 << 10 && needs.private_bytes < 12 << 10, "{needs:?}");
    }
}

#[test]
fn a_firmware_area_that_does_not_fit_is_named_by_its_whole_size() {
    // Tavor's firmware runs in the card's own memory.
    for &model in HCR_MODELS.iter().filter(|&&model| model != Model::MthcaTavor) {
        let card = plug(CardSpec::new(model).firmware_pages(5000));
        let error =
            Profile::small().memory(&mut Board::new(&card, 4096, 1 << 20, 1 << 16)).unwrap_err();
        assert!(matches!(error, Error::Dma { bytes, .. } if bytes == 5000 * 4096), "{error}");
        assert_clean(&card, model);
    }
}
