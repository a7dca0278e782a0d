//! Each feature on a 640×480 RGB image.
#![allow(missing_docs)]

use criterion::{Criterion, criterion_group, criterion_main};
use veduta_image::sectors::{self, HsvBins};
use veduta_image::{ImageView, Pyramid, PyramidShape, cells, hog};

fn bench_features(criterion: &mut Criterion) {
    let pixels: Vec<u8> = (0..640 * 480 * 3)
        .map(|index| (128.0 + 100.0 * (index as f32 * 0.013).sin()) as u8)
        .collect();
    let image = ImageView::new(&pixels, 640, 480, 3).unwrap();
    let shape = PyramidShape {
        area: 65_536,
        enlarge: true,
        level_count: 4,
        per_octave: 2,
        halving: false,
        colour: false,
    };
    let bins = HsvBins::new([18, 8, 8]).unwrap();
    criterion.bench_function("pyramid", |bencher| {
        bencher.iter(|| Pyramid::new(image, shape))
    });
    criterion.bench_function("hog", |bencher| bencher.iter(|| hog::compute_hog(image, 8)));
    criterion.bench_function("gradient cells", |bencher| {
        bencher.iter(|| cells::compute_gradient_cells(image))
    });
    criterion.bench_function("hsv histograms", |bencher| {
        bencher.iter(|| sectors::compute_hsv_histograms(image, [4, 4], bins, false))
    });
}

criterion_group!(benches, bench_features);
criterion_main!(benches);
