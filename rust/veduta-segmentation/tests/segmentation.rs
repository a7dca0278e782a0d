//! Training, upsampling and unmixing on synthetic images, on every instruction set.

use rayon::ThreadPoolBuilder;
use veduta_image::ImageView;
use veduta_kernels::{Monitor, isa};
use veduta_segmentation::{
    FitSettings, LabelGrid, Network, NetworkInput, ScoredWindow, TrainingExample, UNKNOWN_LABEL,
    compute_appearance_features, fit_network, unmix_scores, upsample_labels,
};

const SIDE: usize = 96;

/// Returns the pixels and mask of an image that is blue above a slanted line, and striped below.
fn generate_scene(slope: f32) -> (Vec<u8>, Vec<u8>) {
    let compute_label =
        |index: usize| u8::from((index / SIDE) as f32 > 30.0 + slope * (index % SIDE) as f32);
    let compute_colour = |index: usize| {
        [[110, 160, 230], [40, 90 + 60 * (index / 2 % 2) as u8, 30]]
            [usize::from(compute_label(index))]
    };
    (
        (0..SIDE * SIDE).flat_map(compute_colour).collect(),
        (0..SIDE * SIDE).map(compute_label).collect(),
    )
}

fn to_image_view(pixels: &[u8]) -> ImageView<'_> {
    ImageView::new(pixels, SIDE, SIDE, pixels.len() / (SIDE * SIDE)).unwrap()
}

fn compute_accuracy(actual: &[u8], expected: &[u8]) -> f32 {
    actual
        .iter()
        .zip(expected)
        .filter(|(actual, expected)| actual == expected)
        .count() as f32
        / actual.len() as f32
}

#[test]
fn training_on_sparse_labels_is_accurate_for_any_thread_count_and_instruction_set() {
    let (pixels, mut sparse_mask) = generate_scene(0.1);
    (0..SIDE * SIDE)
        .filter(|index| index % 7 > 0)
        .for_each(|index| sparse_mask[index] = UNKNOWN_LABEL);
    let (area, example) = (
        SIDE * SIDE,
        TrainingExample::new(
            to_image_view(&pixels),
            to_image_view(&sparse_mask),
            SIDE * SIDE,
        )
        .unwrap(),
    );
    let settings = FitSettings {
        area,
        step_count: 60,
        batch_size: 4,
        learning_rate: 0.01,
        weight_decay: 0.1,
        dropout: 0.05,
    };
    let [network, multithreaded_network] = [1, 3].map(|thread_count| {
        let initial_network =
            Network::with_random_weights(&[&example], area, vec![[0; 3], [1; 3]], [16, 1, 2], 0)
                .unwrap();
        let pool = ThreadPoolBuilder::new()
            .num_threads(thread_count)
            .build()
            .unwrap();
        pool.install(|| {
            fit_network(
                initial_network,
                &[&example],
                &settings,
                0,
                &Monitor::default(),
            )
        })
        .unwrap()
    });
    let (pixels, expected) = generate_scene(0.4);
    let predict_cells = |network: &Network| {
        network.predict_cells(NetworkInput::new(to_image_view(&pixels), area).unwrap())
    };
    assert_eq!(
        predict_cells(&network).summary,
        predict_cells(&multithreaded_network).summary
    );
    for level in isa::detect_levels() {
        let labels = isa::with_level(level, || {
            upsample_labels(&predict_cells(&network).grid, to_image_view(&pixels))
        })
        .unwrap();
        assert!(compute_accuracy(&labels, &expected) > 0.99);
    }
}

#[test]
fn upsampling_follows_edges_and_ignores_cells_with_zero_margin() {
    let (pixels, expected) = generate_scene(0.3);
    let labels = (0..36)
        .map(|cell| expected[(cell / 6 * 16 + 8) * SIDE + cell % 6 * 16 + 8])
        .collect();
    let mut grid = LabelGrid {
        labels,
        margins: vec![200; 36],
        shape: [6, 6],
    };
    (grid.labels[0], grid.margins[0]) = (9, 0);
    for level in isa::detect_levels() {
        assert_eq!(
            isa::with_level(level, || upsample_labels(&grid, to_image_view(&pixels))).unwrap(),
            expected
        );
    }
    for (width, height) in [(1, 1), (3, 500), (500, 2)] {
        let tiny = vec![7; width * height];
        assert_eq!(
            upsample_labels(&grid, ImageView::new(&tiny, width, height, 1).unwrap())
                .unwrap()
                .len(),
            tiny.len()
        );
    }
}

#[test]
fn unmixing_recovers_a_strip_narrower_than_half_a_window() {
    // Class 17 covers three of the 24 columns, and each window covers eight.
    let is_strip = |column: usize| (10..13).contains(&column);
    let pixels: Vec<u8> = (0..SIDE * SIDE)
        .map(|index| 60 + 120 * u8::from(is_strip(index % SIDE / 4)))
        .collect();
    let scores: Vec<_> = (0..17)
        .map(|left| {
            let fraction = (left..left + 8).filter(|&column| is_strip(column)).count() as f32 / 8.0;
            let mut scores = [0.0; 18];
            (scores[2], scores[17]) = (9.0 * (1.0 - fraction), 9.0 * fraction);
            scores
        })
        .collect();
    let build_window = |index: usize| ScoredWindow {
        rows: index / 17..index / 17 + 8,
        columns: index % 17..index % 17 + 8,
        weight: 4.0,
        scores: &scores[index % 17],
    };
    let windows: Vec<_> = (0..17 * 17).map(build_window).collect();
    let expected: Vec<_> = (0..24 * 24)
        .map(|cell| if is_strip(cell % 24) { 17 } else { 2 })
        .collect();
    for level in isa::detect_levels() {
        let actual = isa::with_level(level, || {
            unmix_scores(
                &windows,
                &compute_appearance_features(to_image_view(&pixels), [24; 2]),
                &[1.0; 576],
                [24; 2],
                18,
            )
        });
        assert_eq!(actual.unwrap().labels, expected);
    }
}
