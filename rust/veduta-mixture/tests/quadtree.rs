//! Tests the concept quadtree on 4×4 grids of materials, each of which has a one-hot histogram.

use veduta_kernels::{Error, Monitor, Result};
use veduta_mixture::{
    BackgroundSettings, HistogramPart, Initialisation, Quadtree, TreeLevel, TreeShape,
};

const MATERIAL_COUNT: usize = 3;
const SETTINGS: BackgroundSettings = BackgroundSettings {
    prototype_count: 2,
    max_iter: 30,
    tol: 1e-4,
    n_init: 3,
    min_deviation: 0.05,
    use_masks: true,
    initialisation: Initialisation::KMeansPlusPlus,
    seed: 0,
};

/// The second histogram part is constant across sectors.
fn build_shape(side: usize) -> TreeShape {
    let parts = [0..MATERIAL_COUNT, MATERIAL_COUNT..MATERIAL_COUNT + 1];
    TreeShape {
        side,
        parts: parts.map(|bins| HistogramPart { bins, total: 1.0 }).into(),
        tau: 0.05,
    }
}

fn build_photo(materials: [usize; 16]) -> Vec<f32> {
    let build_histogram = |material| {
        (0..=MATERIAL_COUNT).map(move |bin| f32::from(bin == material || bin == MATERIAL_COUNT))
    };
    materials.into_iter().flat_map(build_histogram).collect()
}

fn fit_tree(material_counts: &[(usize, usize)], monitor: &Monitor) -> Result<Quadtree> {
    let repeat_photo =
        |&(material, count): &(usize, usize)| build_photo([material; 16]).repeat(count);
    Quadtree::fit(
        &material_counts
            .iter()
            .flat_map(repeat_photo)
            .collect::<Vec<_>>(),
        build_shape(4),
        &SETTINGS,
        monitor,
    )
}

fn fit_two_materials() -> Quadtree {
    fit_tree(&[(0, 8), (1, 8)], &Monitor::default()).unwrap()
}

#[test]
fn sector_is_split_until_it_contains_one_material() {
    let tree = fit_two_materials();
    assert_eq!((tree.levels().len(), tree.concept_count()), (1, 2));
    let get_concept = |material| {
        tree.label_sectors(&build_photo([material; 16]))
            .unwrap()
            .labels[0]
    };
    assert_ne!(get_concept(0), get_concept(1));
    assert_eq!(
        tree.label_sectors(&build_photo([1; 16])).unwrap().levels,
        [0; 16]
    );

    let materials = [0, 0, 1, 1, 0, 0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 0];
    let result = tree.label_sectors(&build_photo(materials)).unwrap();
    assert_eq!(result.labels, materials.map(get_concept));
    assert_eq!(
        result.levels,
        [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 1, 1, 2, 2]
    );
    assert_eq!(
        tree.label_sectors(&build_photo([2; 16])).unwrap().levels,
        [2; 16]
    );
}

#[test]
fn distances_exclude_a_constant_histogram_part() {
    let tree = fit_two_materials();
    assert_eq!(tree.varying_bins(), [true, true, true, false]);
    let mut distances = tree.compute_distances(&[0.7, 0.2, 0.1, 1.0]).unwrap();
    distances.sort_by(f32::total_cmp);
    assert!((distances[0] - 0.3).abs() < 1e-3 && (distances[1] - 0.8).abs() < 1e-3);
    for prototype in tree.prototypes().chunks(MATERIAL_COUNT + 1) {
        assert!((prototype[..MATERIAL_COUNT].iter().sum::<f32>() - 1.0).abs() < 1e-5);
    }
}

#[test]
fn concept_requires_more_than_five_items() {
    for (rare_count, level) in [(5, 1), (6, 0)] {
        let tree = fit_tree(&[(0, 12), (1, rare_count)], &Monitor::default()).unwrap();
        assert_eq!(
            tree.label_sectors(&build_photo([1; 16])).unwrap().levels,
            [level; 16]
        );
    }
}

#[test]
fn new_rebuilds_a_tree_and_rejects_invalid_levels() {
    let tree = fit_two_materials();
    let rebuild_tree = |side, levels: &[TreeLevel], varying_bins: &[bool]| {
        Quadtree::new(build_shape(side), levels.into(), varying_bins.into())
    };
    let rebuilt = rebuild_tree(4, tree.levels(), tree.varying_bins()).unwrap();
    assert_eq!(rebuilt.prototypes(), tree.prototypes());
    assert!(rebuilt.label_sectors(&[0.0; 4]).is_err());

    let invalid_level = TreeLevel {
        concept_prototypes: vec![2],
        ..tree.levels()[0].clone()
    };
    assert!(rebuild_tree(4, &[invalid_level], tree.varying_bins()).is_err());
    assert!(rebuild_tree(3, tree.levels(), tree.varying_bins()).is_err());
    assert!(rebuild_tree(4, tree.levels(), &[true; 3]).is_err());
}

#[test]
fn fit_can_be_cancelled() {
    let monitor = Monitor::default();
    monitor.cancel();
    assert_eq!(
        fit_tree(&[(0, 8), (1, 8)], &monitor).err(),
        Some(Error::Cancelled)
    );
}
