//! Each stage on a 481×321 RGB image, with one deep tree.
#![allow(missing_docs)]

use criterion::{Criterion, criterion_group, criterion_main};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use veduta_contour::{
    Channels, Forest, Sample, TreeSettings, compute_channels, detect_contours, grow_tree,
    suppress_non_maxima,
};
use veduta_image::ImageView;
use veduta_kernels::Monitor;

fn bench_contour_stages(criterion: &mut Criterion) {
    let (mut rng, monitor) = (Pcg64::seed_from_u64(0), Monitor::default());
    let pixels: Vec<u8> = (0..481 * 321 * 3).map(|_| rng.random()).collect();
    let photo = ImageView::new(&pixels, 481, 321, 3).unwrap();
    let planes = compute_channels(photo);
    let channels = Channels::new(&planes, 481).unwrap();
    let build_sample = |index: usize| Sample {
        photo: 0,
        x: index % 481,
        y: index / 481,
        class: rng.random_range(0..20),
    };
    let samples: Vec<Sample> = (0..481 * 321).step_by(16).map(build_sample).collect();
    let settings = TreeSettings {
        features_per_node: 146,
        min_samples_leaf: 5,
        contour_weight: 1.0,
        seed: 0,
    };
    let grow = || grow_tree(&[channels], &samples, settings, &monitor).unwrap();
    let forest = Forest::new(&grow(), 19).unwrap();
    let detect = || detect_contours(&forest, photo, &[1.0], None, &monitor).unwrap();
    let map = detect();
    criterion.bench_function("channels", |bencher| {
        bencher.iter(|| compute_channels(photo))
    });
    criterion.bench_function("grow", |bencher| bencher.iter(grow));
    criterion.bench_function("walk", |bencher| {
        bencher.iter(|| forest.predict_strengths(channels, 2, None))
    });
    criterion.bench_function("contours", |bencher| bencher.iter(detect));
    criterion.bench_function("suppress", |bencher| {
        bencher.iter(|| suppress_non_maxima(&map, 481))
    });
}

criterion_group!(benches, bench_contour_stages);
criterion_main!(benches);
