"""Models, token trees and stages. Knows no store."""
