//! Compares every instruction set with the baseline. tests/sketch_tokens checks the values.

use proptest::prelude::*;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use veduta_contour::{
    Channels, Forest, Sample, TreeSettings, WINDOW_SIZE, compute_channels, describe_patches,
    grow_tree, suppress_non_maxima,
};
use veduta_image::ImageView;
use veduta_kernels::{Monitor, isa};

/// Returns `function()` on each instruction set, the baseline last. Rayon runs on one thread.
fn run_on_each_level<T: Send>(function: impl Fn() -> T + Sync) -> Vec<T> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    let run_on_level = |level| pool.install(|| isa::with_level(level, &function));
    isa::detect_levels().into_iter().map(run_on_level).collect()
}

fn generate_noise(length: usize, seed: u64) -> Vec<u8> {
    let mut rng = Pcg64::seed_from_u64(seed);
    (0..length).map(|_| rng.random()).collect()
}

/// Allows 1% of values to differ: rounding can break a tie, such as the strongest colour plane.
fn matches_baseline<T: Copy + Into<f32>>(results: &[Vec<T>], tolerance: f32) -> bool {
    let baseline = &results[results.len() - 1];
    results.iter().all(|result| {
        let pairs = result.iter().zip(baseline);
        pairs
            .filter(|&(&a, &b)| (a.into() - b.into()).abs() > tolerance)
            .count()
            <= baseline.len() / 100
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::with_cases(8)
    })]

    #[test]
    fn channels_match_baseline(width in 1..70usize, height in 1..40usize, is_colour: bool, seed: u64) {
        let channel_count = if is_colour { 3 } else { 1 };
        let pixels = generate_noise(width * height * channel_count, seed);
        let photo = ImageView::new(&pixels, width, height, channel_count).unwrap();
        prop_assert!(matches_baseline(&run_on_each_level(|| compute_channels(photo)), 1.0));
    }

    #[test]
    fn suppression_matches_baseline(width in 1..70usize, height in 1..140usize, seed: u64) {
        let map: Vec<f32> = generate_noise(width * height, seed).into_iter().map(f32::from).collect();
        prop_assert!(matches_baseline(&run_on_each_level(|| suppress_non_maxima(&map, width).unwrap()), 0.0));
    }

    #[test]
    fn descriptors_match_baseline(seed: u64) {
        let patch: Vec<u8> = generate_noise(WINDOW_SIZE * WINDOW_SIZE, seed).iter().map(|value| value / 240).collect();
        prop_assert!(matches_baseline(&run_on_each_level(|| describe_patches(&patch).unwrap()), 1e-6));
    }

    #[test]
    fn trees_are_identical_and_fit_their_training_samples(features_per_node in 20..80usize, seed: u64) {
        let planes = compute_channels(ImageView::new(&generate_noise(20 * 15 * 3, seed), 20, 15, 3).unwrap());
        let photo = Channels::new(&planes, 20).unwrap();
        let build_sample = |(index, value): (usize, u8)| Sample { photo: 0, x: index % 20, y: index / 20, class: value % 4 };
        let samples: Vec<Sample> = generate_noise(20 * 15, !seed).into_iter().enumerate().map(build_sample).collect();
        let settings = TreeSettings { features_per_node, min_samples_leaf: 1, contour_weight: 1.0, seed };
        let trees = run_on_each_level(|| grow_tree(&[photo], &samples, settings, &Monitor::default()).unwrap());
        prop_assert!(trees.iter().all(|tree| *tree == trees[0]));
        let strengths = Forest::new(&trees[0], 3).unwrap().predict_strengths(photo, 1, None).unwrap();
        for (sample, strength) in samples.iter().zip(strengths) {
            prop_assert!((strength - f32::from(sample.class.min(1))).abs() < 1e-4);
        }
    }
}
