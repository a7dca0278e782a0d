//! Compares each pooling method with scores computed one window at a time, on every instruction
//! set.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use veduta_detect::{Descriptors, Detectors, suppress_non_maxima};
use veduta_image::{CellGrid, Projection, WindowShape, Windows, paint_boxes};
use veduta_kernels::isa;
use veduta_kernels::matmul::Matrix;

fn generate_values(count: usize, seed: u16) -> Vec<f32> {
    (0..count)
        .map(|index| ((index * index % 9973 + usize::from(seed)) as f32 * 1.37).sin())
        .collect()
}

fn build_windows(sides: [usize; 2], channels: usize, shape: WindowShape, seed: u16) -> Windows {
    let grids = [sides, [sides[0] / 2, sides[1] / 2]].map(|[rows, columns]| {
        let step = [1.0 / columns.max(1) as f32, 1.0 / rows.max(1) as f32];
        CellGrid::new(
            generate_values(rows * columns * channels, seed),
            [rows, columns, channels],
            [0.0; 2],
            step,
        )
        .unwrap()
    });
    Windows::new(&grids, shape).unwrap()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Asserts that every pooling method matches reference scores for `photo`, within the quantisation
/// `tolerance`.
fn assert_pooling_matches_reference(
    photo: &Descriptors,
    weights: &[f32],
    odd_length: usize,
    tolerance: f32,
) {
    let (segment_count, length) = photo.shape();
    let bank = Detectors::new(
        Matrix::from_rows(weights, length),
        segment_count,
        odd_length,
    )
    .unwrap();
    let compute_score = |detector: usize, window: usize| {
        let weights = &weights[detector * length..][..length];
        let values = photo.dequantise_window(window);
        let even_length = length - odd_length;
        dot(&weights[..even_length], &values[..even_length])
            + dot(&weights[even_length..], &values[even_length..]).abs()
    };
    let (detector_count, bands) = (bank.detector_count(), photo.windows().bands());
    let pooling_weights = generate_values(bands.len() * detector_count, 7);
    for level in isa::detect_levels() {
        let (best, top, excess, attribution) = isa::with_level(level, || {
            (
                bank.find_best_per_band(photo).unwrap(),
                bank.find_top_matches(photo, 2, 0.5).unwrap(),
                bank.pool_excess(photo, 0.1).unwrap(),
                bank.compute_attribution(photo, 0.1, &pooling_weights)
                    .unwrap(),
            )
        });
        for index in 0..bands.len() * detector_count {
            let (band_windows, detector) = (&bands[index / detector_count], index % detector_count);
            let scores: Vec<f32> = band_windows
                .clone()
                .map(|window| compute_score(detector, window))
                .collect();
            let max_score = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            if band_windows.is_empty() {
                assert_eq!((best.scores[index], best.windows[index]), (max_score, -1));
                continue;
            }
            assert!((best.scores[index] - max_score).abs() <= tolerance);
            assert!(
                (compute_score(detector, best.windows[index] as usize) - max_score).abs()
                    <= 2.0 * tolerance
            );
            let expected: f32 = scores
                .iter()
                .map(|score| (score - 0.1).max(0.0).powi(2))
                .sum();
            assert!(
                (excess[index].sqrt() - expected.sqrt()).abs()
                    <= tolerance * (scores.len() as f32).sqrt()
            );
        }
        for detector in 0..detector_count {
            let photo_max = best.scores[detector..]
                .iter()
                .step_by(detector_count)
                .copied()
                .fold(f32::NEG_INFINITY, f32::max);
            assert!(
                top.scores[detector] == photo_max
                    && top.scores[detector_count + detector] <= photo_max
            );
        }
        let scale = 1.0 + excess.iter().sum::<f32>();
        assert!(
            (attribution.iter().sum::<f32>() - dot(&pooling_weights, &excess)).abs()
                <= 1e-5 * scale
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn raw_window_pooling_matches_reference(sides in [1..14usize, 1..14usize], channels in 1..9usize, size in 1..4usize, stride in 1..3usize, bands in 1..4usize, detector_count in 1..80usize, seed: u16) {
        let photo = Descriptors::from_windows(build_windows(sides, channels, WindowShape { size, stride, band_count: bands }, seed));
        let length = size * size * channels;
        assert_pooling_matches_reference(&photo, &generate_values(detector_count * length, !seed), 0, 0.04 * (length as f32).sqrt());
    }

    #[test]
    fn projected_window_pooling_matches_reference(sides in [2..12usize, 2..12usize], channels in 1..9usize, length in 17..33usize, odd_length in 0..17usize, detector_count in 1..80usize, floor in prop::option::of(0.1..9.0f32), seed: u16) {
        let windows = build_windows(sides, channels, WindowShape { size: 2, stride: 1, band_count: 2 }, seed);
        let (weights, offsets) = (generate_values(4 * channels * length, seed / 2), generate_values(3 * length, seed / 3));
        let matrix = Matrix::from_rows(&weights, length);
        let projection = Projection::new(&weights, &offsets, 2, floor).unwrap();
        for level in isa::detect_levels() {
            let projected = isa::with_level(level, || projection.project_windows(&windows).unwrap());
            for (index, &actual) in projected.iter().enumerate() {
                let (values, [left, top, right, bottom], column) = (windows.dequantise_window(index / length), windows.boxes()[index / length], index % length);
                let gain = floor.map_or(1.0, |floor| (dot(&values, &values) + floor).powf(-0.5));
                let product: f32 = values.iter().enumerate().map(|(row, value)| value * matrix.get(row, column)).sum();
                let shift = offsets[column] + offsets[length + column] * (left + right - 1.0) / 2.0 + offsets[2 * length + column] * (top + bottom - 1.0) / 2.0;
                prop_assert!((actual - gain * product - shift).abs() <= 0.04 * gain * dot(&values, &values).sqrt() + 1e-5);
            }
        }
        let photo = Descriptors::from_projection(windows, &projection, 0.0).unwrap();
        prop_assert!((dot(&photo.dequantise_window(0), &photo.dequantise_window(0)) - 1.0).abs() < 0.03);
        assert_pooling_matches_reference(&photo, &generate_values(detector_count * length, !seed), odd_length, 0.05);
    }

    #[test]
    fn paint_boxes_preserves_the_sum(sides in [2..12usize, 2..12usize], width in 1..60usize, height in 1..60usize, seed: u16) {
        let windows = build_windows(sides, 1, WindowShape { size: 2, stride: 1, band_count: 1 }, seed);
        let values = generate_values(windows.boxes().len(), seed);
        let map = paint_boxes(windows.boxes(), &values, width, height).unwrap();
        prop_assert!((map.iter().sum::<f32>() - values.iter().sum::<f32>()).abs() < 1e-3);
    }
}

#[test]
fn suppression_removes_boxes_that_overlap_a_higher_score() {
    let boxes = [
        [0.0, 0.0, 4.0, 4.0],
        [1.0, 0.0, 5.0, 4.0],
        [2.0, 0.0, 6.0, 4.0],
        [9.0, 9.0, 10.0, 10.0],
    ];
    assert_eq!(
        suppress_non_maxima(&boxes, &[3.0, 2.0, 1.0, f32::NEG_INFINITY], 0.5, 9),
        [0, 2]
    );
    assert_eq!(
        suppress_non_maxima(&boxes, &[2.0, 3.0, 1.0, 0.0], 0.5, 9),
        [1, 3]
    );
    assert_eq!(suppress_non_maxima(&boxes, &[1.0; 4], 0.9, 2), [0, 1]);
}
