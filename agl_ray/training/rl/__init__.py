"""Pure maths: advantages, losses, prefix trees and pack plans."""
