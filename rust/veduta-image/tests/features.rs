//! Compares every instruction set with scalar references written from the definitions.

use std::f32::consts::PI;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use veduta_image::sectors::{self, HsvBins};
use veduta_image::{CellGrid, ImageView, Pyramid, PyramidShape, cells, hog};
use veduta_kernels::isa;

#[derive(Debug)]
struct TestImage(Vec<u8>, [usize; 3]);

impl TestImage {
    fn view(&self) -> ImageView<'_> {
        ImageView::new(&self.0, self.1[0], self.1[1], self.1[2]).unwrap()
    }

    fn get_pixel(&self, x: isize, y: isize, channel: usize) -> f32 {
        let [width, height, channels] = self.1;
        let (x, y) = (
            x.clamp(0, width as isize - 1) as usize,
            y.clamp(0, height as isize - 1) as usize,
        );
        f32::from(self.0[(y * width + x) * channels + channel % channels])
    }

    fn compute_gradient(&self, x: isize, y: isize, channel: usize) -> (f32, f32) {
        (
            self.get_pixel(x + 1, y, channel) - self.get_pixel(x - 1, y, channel),
            self.get_pixel(x, y + 1, channel) - self.get_pixel(x, y - 1, channel),
        )
    }

    fn coordinates(&self) -> impl Iterator<Item = (isize, isize)> {
        (0..self.1[1] as isize).flat_map(|y| (0..self.1[0] as isize).map(move |x| (x, y)))
    }
}

fn generate_images(channels: &'static [usize]) -> impl Strategy<Value = TestImage> {
    (1..50usize, 1..30usize, prop::sample::select(channels)).prop_flat_map(
        |(width, height, channels)| {
            prop::collection::vec(any::<u8>(), width * height * channels)
                .prop_map(move |pixels| TestImage(pixels, [width, height, channels]))
        },
    )
}

fn assert_close(compute: impl Fn() -> CellGrid, expected: &[f32], tolerance: f32) {
    for level in isa::detect_levels() {
        let grid = isa::with_level(level, &compute);
        assert_eq!(grid.values().len(), expected.len());
        for (index, (actual, expected)) in grid.values().iter().zip(expected).enumerate() {
            assert!(
                (actual - expected).abs() <= tolerance,
                "{}: {actual} != {expected} at {index}",
                isa::get_level_name(level)
            );
        }
    }
}

fn compute_triangular_weight(pixel: isize, cell: usize, size: usize) -> f32 {
    (1.0 - ((pixel as f32 + 0.5) / size as f32 - 0.5 - cell as f32).abs()).max(0.0)
}

fn compute_reference_hog(image: &TestImage, cell_size: usize) -> Vec<f32> {
    let [width, height, _] = image.1;
    let (rows, columns) = (
        (height + cell_size / 2) / cell_size,
        (width + cell_size / 2) / cell_size,
    );
    let mut votes = vec![[0.0f32; 18]; rows * columns];
    for (x, y) in image
        .coordinates()
        .filter(|&(x, y)| x.min(y) > 0 && x + 1 < width as isize && y + 1 < height as isize)
    {
        let gradients = (0..3)
            .rev()
            .map(|channel| image.compute_gradient(x, y, channel));
        let (gx, gy) = gradients
            .max_by_key(|(gx, gy)| (gx * gx + gy * gy) as i32)
            .unwrap();
        let bin = ((f64::from(gy).atan2(gx.into()).to_degrees() + 360.0) / 20.0 - 1e-9).round()
            as usize
            % 18;
        for (cell, votes) in votes.iter_mut().enumerate() {
            votes[bin] += gx.hypot(gy)
                * compute_triangular_weight(x, cell % columns, cell_size)
                * compute_triangular_weight(y, cell / columns, cell_size);
        }
    }
    let sum_undirected = |cell: usize, bin: usize| votes[cell][bin] + votes[cell][bin + 9];
    let compute_energy = |row: usize, column: usize| {
        let cell = (row.clamp(1, rows) - 1) * columns + column.clamp(1, columns) - 1;
        (0..9)
            .map(|bin| sum_undirected(cell, bin).powi(2))
            .sum::<f32>()
    };
    let mut descriptor = vec![];
    for cell in 0..rows * columns {
        let factors = [0, 1, 2, 3].map(|block| {
            let (row, column) = (cell / columns + block / 2, cell % columns + block % 2);
            ((0..4)
                .map(|corner| compute_energy(row + corner / 2, column + corner % 2))
                .sum::<f32>()
                + 1e-4)
                .powf(-0.5)
        });
        let values = votes[cell]
            .into_iter()
            .chain((0..9).map(|bin| sum_undirected(cell, bin)));
        descriptor.extend(values.map(|value| {
            factors
                .iter()
                .map(|factor| (value * factor).min(0.2))
                .sum::<f32>()
                / 2.0
        }));
        descriptor.extend(factors.map(|factor| {
            (0..9)
                .map(|bin| (sum_undirected(cell, bin) * factor).min(0.2))
                .sum::<f32>()
                / 18f32.sqrt()
        }));
    }
    descriptor
}

/// Returns the mean of `compute_response(x, y, channel)` under each cell's triangular window.
fn compute_reference_cells(
    image: &TestImage,
    channels: usize,
    compute_response: impl Fn(isize, isize, usize) -> f32,
) -> Vec<f32> {
    let [width, height, _] = image.1;
    let (rows, columns) = (height / 4, width / 4);
    let compute_value = |index: usize| {
        let (row, column) = (index / channels / columns, index / channels % columns);
        let window = (0..64).map(|step| {
            (
                4 * column as isize - 2 + step % 8,
                4 * row as isize - 2 + step / 8,
            )
        });
        let compute_term = |(x, y): (isize, isize)| {
            let response = compute_response(
                x.clamp(0, width as isize - 1),
                y.clamp(0, height as isize - 1),
                index % channels,
            );
            response
                * compute_triangular_weight(x, column, 4)
                * compute_triangular_weight(y, row, 4)
                / 16.0
        };
        window.map(compute_term).sum()
    };
    (0..rows * columns * channels).map(compute_value).collect()
}

/// Returns the component of a gradient along one of eight directions, by the sine rule.
fn project_gradient(gx: f32, gy: f32, direction: usize) -> f32 {
    let angle_difference =
        ((gy.atan2(gx) - direction as f32 * PI / 4.0 + PI).rem_euclid(2.0 * PI) - PI).abs();
    gx.hypot(gy) * (PI / 4.0 - angle_difference).max(0.0).sin() / (PI / 4.0).sin()
}

fn compute_reference_histogram(
    image: &TestImage,
    bin_count: usize,
    compute_bin: impl Fn(isize, isize) -> usize,
) -> Vec<f32> {
    let mut histogram = vec![0.0; bin_count];
    for (x, y) in image.coordinates() {
        histogram[compute_bin(x, y)] += 1.0 / (image.1[0] * image.1[1]) as f32;
    }
    histogram
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn hog_matches_reference(image in generate_images(&[1, 3]), size in 2..10usize) {
        assert_close(|| hog::compute_hog(image.view(), size).unwrap(), &compute_reference_hog(&image, size), 1e-5);
    }

    #[test]
    fn texture_cells_match_reference(image in generate_images(&[1])) {
        let take_square_roots = |means: Vec<f32>| means.into_iter().map(f32::sqrt).collect::<Vec<_>>();
        let gradients = compute_reference_cells(&image, 8, |x, y, channel| {
            let (gx, gy) = image.compute_gradient(x, y, 0);
            project_gradient(gx, gy, channel)
});
        assert_close(|| cells::compute_gradient_cells(image.view()), &take_square_roots(gradients), 0.01);
        let ridges = compute_reference_cells(&image, 8, |x, y, channel| {
            let (dx, dy) = [(1, 0), (1, 1), (0, 1), (-1, 1)][channel % 4];
            let second_difference = 2.0 * image.get_pixel(x, y, 0) - image.get_pixel(x + dx, y + dy, 0) - image.get_pixel(x - dx, y - dy, 0);
            (if channel < 4 { second_difference } else { -second_difference }).max(0.0)
        });
        assert_close(|| cells::compute_ridge_cells(image.view()), &take_square_roots(ridges), 0.01);
        let patterns = compute_reference_cells(&image, 16, |x, y, channel| {
            let (dx, dy) = [(1, 0), (1, 1), (0, 1), (-1, 1)][channel % 4];
            let (forward_sign, backward_sign) = [(1.0, 1.0), (-1.0, -1.0), (1.0, -1.0), (-1.0, 1.0)][channel / 4];
            let soft_threshold = |sign: f32, step: isize| (sign * (image.get_pixel(x + step * dx, y + step * dy, 0) - image.get_pixel(x, y, 0)) / 3.0).clamp(0.0, 1.0);
            soft_threshold(forward_sign, 1) * soft_threshold(backward_sign, -1)
        });
        assert_close(|| cells::compute_pattern_cells(image.view()), &take_square_roots(patterns), 0.001);
    }

    #[test]
    fn colour_cells_match_reference(image in generate_images(&[1, 3])) {
        let mut expected = compute_reference_cells(&image, 6, |x, y, channel| {
            let [red, green, blue] = [0, 1, 2].map(|plane| image.get_pixel(x, y, plane));
            let opponents = [(red + green + blue) / 6.0 - 64.0, red - green, (red + green) / 2.0 - blue];
            opponents[channel % 3].powi(1 + channel as i32 / 3)
        });
        for index in (0..expected.len()).filter(|index| index % 6 >= 3) {
            expected[index] = 2.0 * (expected[index] - expected[index - 3].powi(2)).max(0.0).sqrt();
        }
        assert_close(|| cells::compute_colour_cells(image.view()), &expected, 0.05);
        let gradients = compute_reference_cells(&image, 24, |x, y, channel| {
            let mixture = [[1.0 / 6.0; 3], [2.0, -2.0, 0.0], [1.0, 1.0, -2.0]][channel / 8];
            let planes = [0, 1, 2].map(|plane| image.compute_gradient(x, y, plane));
            let gx = (0..3).map(|plane| mixture[plane] * planes[plane].0).sum();
            let gy = (0..3).map(|plane| mixture[plane] * planes[plane].1).sum();
            project_gradient(gx, gy, channel % 8)
        });
        let roots: Vec<f32> = gradients.into_iter().map(f32::sqrt).collect();
        assert_close(|| cells::compute_colour_gradient_cells(image.view()), &roots, 0.02);
    }

    #[test]
    fn hsv_histograms_match_reference(image in generate_images(&[1, 3]), bins in [1..20usize, 1..9usize, 1..9usize]) {
        let expected = compute_reference_histogram(&image, bins.iter().product(), |x, y| {
            let [red, green, blue] = [0, 1, 2].map(|plane| image.get_pixel(x, y, plane) as usize);
            let max_channel = red.max(green).max(blue);
            let chroma = max_channel - red.min(green).min(blue);
            let full_angle = 6 * chroma.max(1);
            let angle = if max_channel == red { full_angle + green - blue } else if max_channel == green { 2 * chroma + blue - red } else { 4 * chroma + red - green };
            let saturation = (chroma * bins[1] / max_channel.max(1)).min(bins[1] - 1);
            (angle % full_angle * bins[0] / full_angle * bins[1] + saturation) * bins[2] + max_channel * bins[2] / 256
        });
        assert_close(|| sectors::compute_hsv_histograms(image.view(), [1, 1], HsvBins::new(bins).unwrap(), true).unwrap(), &expected, 1e-4);
    }

    #[test]
    fn gradient_histograms_match_reference(image in generate_images(&[1])) {
        let expected = compute_reference_histogram(&image, 21, |x, y| {
            let (gx, gy) = image.compute_gradient(x, y, 0);
            let orientation = (gy.abs().atan2(gx.abs()).to_degrees() / 22.5).round() as usize;
            let strength = [3.0, 9.0, 24.0, 60.0].iter().filter(|&&start| gx.hypot(gy) >= start).count();
            if strength == 0 { 0 } else { 1 + 5 * (strength - 1) + orientation }
        });
        assert_close(|| sectors::compute_gradient_histograms(image.view(), [1, 1]).unwrap(), &expected, 1e-4);
    }

    #[test]
    fn halve_returns_rounded_means(image in generate_images(&[1, 3])) {
        let [width, height, channels] = image.1;
        prop_assume!(width > 1 && height > 1);
        let compute_mean = |index: usize| {
            let (x, y) = (index / channels % (width / 2), index / channels / (width / 2));
            let corners = (0..4).map(|corner| image.get_pixel((2 * x + corner % 2) as isize, (2 * y + corner / 2) as isize, index % channels));
            (corners.sum::<f32>() / 4.0).round() as u8
        };
        let expected: Vec<_> = (0..width / 2 * (height / 2) * channels).map(compute_mean).collect();
        for level in isa::detect_levels() {
            prop_assert_eq!(&isa::with_level(level, || image.view().halve()).into_pixels(), &expected);
        }
    }

    #[test]
    fn pyramid_base_level_fits_a_window(image in generate_images(&[1, 3]), enlarge: bool, halving: bool) {
        let shape = PyramidShape { area: 20_000, enlarge, level_count: 8, per_octave: 2 - usize::from(halving), halving, colour: false };
        let pyramid = Pyramid::new(image.view(), shape).unwrap();
        let first = pyramid.level(0).unwrap();
        prop_assert!(first.width().min(first.height()) >= 64 && first.width() * first.height() < 24_000);
        prop_assert!(pyramid.level(7).is_ok() && pyramid.level(8).is_err());
    }
}
