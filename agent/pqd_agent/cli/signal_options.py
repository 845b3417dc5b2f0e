"""The signal options of `analyze` and `start`. Name each parameter as its field in `SignalOptions`."""

from typing import Annotated

from typer import Option

Rate = Annotated[float | None, Option(metavar="HZ", help="Samples a second, if the source states none.")]
Frequency = Annotated[
    float | None, Option(metavar="HZ", help="50 or 60. By default the file's header, else measured.")
]
Nominal = Annotated[
    float | None,
    Option(metavar="VOLTS", help="Primary RMS of one channel. For a recording, its first steady cycles."),
]
Channels = Annotated[
    str | None, Option(metavar="A,B,C", help="The phase voltages, by name or by number from 1; or an svID.")
]
Scale = Annotated[float | None, Option(metavar="K", help="Multiply the samples by this, to get volts.")]
Timezone = Annotated[
    str | None, Option(metavar="ZONE", help="The zone of the site and its recordings, such as Europe/Paris.")
]
Phases = Annotated[int | None, Option(metavar="N", help="How many phases a pipe interleaves (default 1).")]
SampleType = Annotated[
    str | None, Option(metavar="TYPE", help="A pipe's samples: float32 (default), int16 or int32.")
]
StallSeconds = Annotated[
    float | None,
    Option(metavar="SECONDS", help="A live source with no data this long has a gap (default 1.5)."),
]
