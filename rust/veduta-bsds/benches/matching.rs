//! Thinning and matching wavy lines on a 481×321 map.
#![allow(missing_docs)]

use criterion::{Criterion, criterion_group, criterion_main};
use veduta_kernels::Monitor;

fn draw_waves(frequency: f32, thickness: usize) -> Vec<u8> {
    let compute_pixel = |index: usize| {
        let shift = 8.0 + 8.0 * ((index % 481) as f32 * frequency).sin();
        u8::from((index / 481 + shift as usize) % 30 < thickness)
    };
    (0..481 * 321).map(compute_pixel).collect()
}

fn bench_matching(criterion: &mut Criterion) {
    let (map, truth, monitor) = (
        draw_waves(0.05, 3),
        draw_waves(0.051, 1),
        Monitor::default(),
    );
    criterion.bench_function("thin", |bencher| {
        bencher.iter(|| veduta_bsds::thin_lines(&mut map.clone(), 481))
    });
    criterion.bench_function("thin and match", |bencher| {
        bencher.iter(|| veduta_bsds::count_matches(&map, 481, &truth, &[1], &monitor))
    });
}

criterion_group!(benches, bench_matching);
criterion_main!(benches);
