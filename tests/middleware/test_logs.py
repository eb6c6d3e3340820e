import logging

from mainline_middleware import safe_logger
from tests.middleware.support import unique


def test_a_safe_logger_names_its_caller(caplog):
    safe_logger("shop").warning("%d widgets", 3)
    [record] = caplog.records
    assert (record.getMessage(), record.funcName) == ("3 widgets", "test_a_safe_logger_names_its_caller")


def test_a_line_that_logging_refuses_goes_to_stderr(capsys):
    logging.getLogger(name := unique()).addFilter(lambda record: 1 / 0)
    safe_logger(name).exception("%d widgets", 3)
    assert "ZeroDivisionError: division by zero. The line was: 3 widgets" in capsys.readouterr().err


def test_a_python_that_made_its_records_another_way_would_stop_the_boot(script):
    script("""
        import logging
        logging.Logger.critical = lambda self, text: self.handle(logging.makeLogRecord({"msg": text}))
        try:
            Chain()
        except TelemetryError as error:
            assert "makeRecord" in str(error)
        else:
            raise AssertionError
    """)
