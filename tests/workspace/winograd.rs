//! The example, against its direct convolution.

#[allow(dead_code, reason = "its `main` only prints")]
#[path = "../../examples/winograd.rs"]
mod example;

use example::{Shape, infer};

#[test]
fn a_hundred_runs_transform_once_and_keep_only_the_packed_weights() {
    let layers = [(4, 8), (8, 4)].map(|(ins, outs)| Shape { image: [4, 4], ins, outs });
    let findings = infer(&layers, 100).unwrap();
    assert_eq!(findings.transforms, [1, 1]);
    // Rounding differs between the two methods, so equal results would mean that none were compared.
    assert!(findings.error > 0.0 && findings.error < 1e-5, "{findings:?}");

    // In bytes, for either layer: 32 kernels of 9 values or 16 points, and 4 tiles of 12 channels.
    let (original, points, temporaries) = (32 * 9 * 4, 32 * 16 * 4, 4 * 16 * 12 * 4);
    assert_eq!(findings.held, 2 * points + temporaries);
    assert_eq!(findings.unshared, 2 * (original + 2 * points + temporaries));
}

#[test]
fn partial_tiles_and_partial_panels_are_right() {
    for (image, ins, outs) in [([1, 1], 1, 1), ([5, 3], 3, 6), ([2, 7], 5, 9)] {
        let findings = infer(&[Shape { image, ins, outs }], 3).unwrap();
        assert!(findings.error < 1e-5, "{findings:?}");
    }
}
