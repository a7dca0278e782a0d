//! Segmentation of a 320×240 photo, with a network of the bundled model's size.
#![allow(missing_docs)]

use criterion::{Criterion, criterion_group, criterion_main};
use veduta_image::ImageView;
use veduta_segmentation::{Network, NetworkInput, TrainingExample, upsample_labels};

fn bench_segmentation(criterion: &mut Criterion) {
    let compute_byte =
        |index: usize| (index / 3 % 320 / 70 * 50 + index / 960 / 50 * 9 + index * 7 % 23) as u8;
    let (pixels, area): (Vec<_>, _) = ((0..320 * 240 * 3).map(compute_byte).collect(), 256 * 256);
    let photo = ImageView::new(&pixels, 320, 240, 3).unwrap();
    let example =
        TrainingExample::new(photo, ImageView::new(&[0], 1, 1, 1).unwrap(), area).unwrap();
    let network =
        Network::with_random_weights(&[&example], area, vec![[3; 3]; 8], [64, 3, 8], 0).unwrap();
    let predict_cells = || network.predict_cells(NetworkInput::new(photo, area).unwrap());
    criterion.bench_function("region inputs", |bencher| {
        bencher.iter(|| NetworkInput::new(photo, area))
    });
    criterion.bench_function("region cells", |bencher| bencher.iter(predict_cells));
    let grid = predict_cells().grid;
    criterion.bench_function("region pixels", |bencher| {
        bencher.iter(|| upsample_labels(&grid, photo))
    });
}

criterion_group!(benches, bench_segmentation);
criterion_main!(benches);
